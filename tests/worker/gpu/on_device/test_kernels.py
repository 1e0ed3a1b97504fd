"""Each Triton kernel against its twin, which computes in float32 from the same inputs."""

import mmap
from itertools import product

import numpy as np
import pytest
import torch

from tests.worker.gpu.on_device.shapes import architecture_of
from tokenmill_worker.kernels.gpu import rowwise
from tokenmill_worker.kernels.gpu.attention import Attention, attend_tiles, merge_splits
from tokenmill_worker.kernels.gpu.chaining import can_chain
from tokenmill_worker.kernels.gpu.forward import TritonKernels
from tokenmill_worker.kernels.gpu.inputs import Inputs, lay_out, upload
from tokenmill_worker.kernels.gpu.sampling.backend import TritonSampling
from tokenmill_worker.kernels.reference import forward as reference
from tokenmill_worker.kernels.reference.attention import cache_slots
from tokenmill_worker.kernels.reference.forward import TorchKernels, TorchStep
from tokenmill_worker.kernels.reference.sampling import TorchSampling
from tokenmill_worker.kernels.sampling import NONE, TOKEN, SlotTable, Step
from tokenmill_worker.model.synthetic import made_up_batch
from tokenmill_worker.selfcheck.sampling import compare_sampler, slot_header

BF16, FP16 = torch.bfloat16, torch.float16
TABLES = np.random.default_rng(0).permutation(5 * 13).astype(np.int32).reshape(5, 13)
# Decodes on both sides of a block's edge, a first token, drafts, and a chunk with a past.
RUNS = [range(63, 64), range(192, 193), range(1), range(14, 17), range(47, 82)]


def noise(device, dtype, *shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def assert_close(actual, expected):
    tolerance = 2.5 * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(
        actual.float(), expected, rtol=tolerance, atol=tolerance, equal_nan=True
    )


def steps_for(geometry, device, dtype, batch):
    kernels = TritonKernels(geometry, device, dtype)
    inputs = Inputs(*upload(lay_out(batch, geometry, 16), device))
    return kernels, inputs, TorchStep(TorchKernels(geometry, device, torch.float32), batch)


@pytest.mark.parametrize(
    ("heads", "dtype", "window", "processors"),
    [
        ((8, 2, 128), BF16, None, 1),
        ((4, 1, 128), FP16, None, 6),
        ((3, 1, 64), BF16, 70, 4),
        ((2, 2, 64), FP16, 16, 1),
        ((20, 1, 40), FP16, 1, 1),
        ((2, 1, 256), FP16, 37, 4),
    ],
    ids=str,
)
def test_attention(device, heads, dtype, window, processors):
    geometry, batch = architecture_of(*heads).geometry, made_up_batch(RUNS, TABLES, 9)
    kernels, inputs, twin = steps_for(geometry, device, dtype, batch)
    cache = kernels.new_cache(TABLES.size).fill_(torch.nan)
    slots = cache_slots(made_up_batch([range(run.stop) for run in RUNS], TABLES, 9), 16)
    cache[:, slots] = noise(device, dtype, 2, len(slots), *heads[1:])
    queries = noise(device, dtype, len(batch.token_ids), heads[0], heads[2])
    attention = Attention(geometry, 16, processors, kernels.is_chained)
    attended = attention(queries, cache, inputs, window)
    assert attended.isfinite().all()
    assert_close(attended, twin.attend(queries.float(), cache.float(), window))


def test_attention_merges_more_splits_than_it_loads_at_once(device):
    geometry, tables = architecture_of().geometry, np.arange(2 * 150, dtype=np.int32).reshape(2, -1)
    batch = made_up_batch([range(2300, 2301), range(9, 10)], tables, 9)
    _, inputs, twin = steps_for(geometry, device, FP16, batch)
    cache = noise(device, FP16, 2, tables.size * 16, 1, 64)
    queries, attention = 4 * noise(device, FP16, 2, 3, 64), Attention(geometry, 16, 132)
    assert attention.plan(inputs, None)[0].spans[0, 1] > 32
    attended = attention(queries, cache, inputs, None)
    assert_close(attended, twin.attend(queries.float(), cache.float(), None))


def test_attention_launched_without_a_plan_splits_every_tile_alike(device):
    geometry, batch = architecture_of().geometry, made_up_batch(RUNS[:2], TABLES, 9)
    _, inputs, twin = steps_for(geometry, device, FP16, batch)
    cache, queries = noise(device, FP16, 2, TABLES.size * 16, 1, 64), noise(device, FP16, 2, 3, 64)
    attended, partials = torch.empty_like(queries), torch.empty((2 * 3 * 16, 64), device=device)
    outputs = inputs.short_tiles, attended, partials, partials[:, 0].clone()
    shape = {"GROUP": 3, "KV_HEADS": 1, "HEAD_DIM": 64, "WIDTH": 64, "ROWS": 16}
    given = *outputs, queries, *cache, inputs.tables, 2**30
    attend_tiles[2, 1, 3](*given, **shape, KEYS=64, BLOCK_SIZE=16)
    merge_splits[2, 1, 16](*outputs, 3, **shape, SPLITS=32)
    assert_close(attended.flatten(1), twin.attend(queries.float(), cache.float(), None))


def test_a_nan_in_one_split_reaches_its_own_sequence_and_no_other(device):
    geometry, batch = architecture_of().geometry, made_up_batch(RUNS[:2], TABLES, 9)
    _, inputs, _ = steps_for(geometry, device, FP16, batch)
    cache = noise(device, FP16, 2, TABLES.size * 16, 1, 64)
    cache[0, TABLES[1, 5] * 16] = torch.nan
    attended = Attention(geometry, 16, 4)(noise(device, FP16, 2, 3, 64), cache, inputs, None)
    assert attended[0].isfinite().all()
    assert attended[1].isnan().all()


@pytest.mark.parametrize(
    ("heads", "dtype", "normed"),
    [((8, 2, 128), BF16, False), ((6, 3, 64), FP16, True), ((2, 1, 40), FP16, True)],
    ids=str,
)
def test_rope_and_the_cache_write(device, heads, dtype, normed):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    geometry = architecture_of(*heads, rope_scaling=yarn).geometry
    batch = made_up_batch(RUNS[:4], TABLES, 9)
    kernels, inputs, twin = steps_for(geometry, device, dtype, batch)
    qkv = noise(device, dtype, 6, (heads[0] + 2 * heads[1]) * heads[2])
    gains = noise(device, torch.float32, 2, heads[2])
    norms = tuple(gain.clone() for gain in gains) if normed else None
    cache = kernels.new_cache(TABLES.size).fill_(torch.nan)
    expected_cache = cache.float()
    expected = twin.rotate_and_cache(qkv.float(), expected_cache, norms)
    assert_close(kernels.step(inputs).rotate_and_cache(qkv, cache, norms), expected)
    assert_close(cache, expected_cache)


@pytest.mark.parametrize(("rows", "width", "dtype"), [(3, 72, FP16), (2, 4096, BF16), (0, 8, FP16)])
@pytest.mark.parametrize("adds", [False, True])
def test_add_and_norm(device, rows, width, dtype, adds):
    update, residual = (each.clone() for each in noise(device, dtype, 2, rows, width) * 300)
    weight = noise(device, torch.float32, width)
    expected = reference.add_norm(update.float(), residual.float() if adds else None, weight, 1e4)
    given = update, residual if adds else None, weight, 1e4
    normed, total = rowwise.add_norm(*given, can_chain(device))
    assert_close(normed, expected[0])
    assert_close(total, expected[1])


@pytest.mark.parametrize(("width", "dtype"), [(107, FP16), (1024, BF16), (1025, FP16)])
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_activate_and_multiply(device, width, dtype, activation):
    gate_up = noise(device, dtype, 3, 2 * width) * 8
    gated = rowwise.silu_multiply(gate_up, can_chain(device), activation)
    assert_close(gated, reference.silu_multiply(gate_up.float(), activation))


def test_the_sampler(device):
    vocab_size, block = (128_256, 4096) if device.type == "cuda" else (301, 256)
    outcome = compare_sampler(lambda: TritonSampling(device.type, block=block), vocab_size, device)
    assert outcome.passed, outcome.detail


@pytest.mark.parametrize(("spread", "grain"), [(0.1, 2**-16), (4, 2**-16), (2, 0.5)])
def test_filters_within_the_samplers_registers_and_beyond_them(device, spread, grain):
    """Flat logits make top-p wide, and a coarse grain makes ties at every cut."""
    vocab_size, block = (128_256, 2048) if device.type == "cuda" else (701, 256)
    filters = list(product([0, 5, block // 2, block + 9], [0.3, 0.95, 1.0]))
    table, rows = SlotTable(len(filters)), range(len(filters))
    for row, (top_k, top_p) in enumerate(filters):
        table.write(row, 0, slot_header(top_k=top_k, top_p=top_p, num_alternatives=NONE))
    logits = (noise("cpu", torch.float32, len(rows), vocab_size) * spread / grain).round() * grain
    draws = np.array([(row, row, row, NONE, NONE, NONE) for row in rows], np.int32)
    step = Step(draws, np.empty((0, 1), np.int32))
    drawn = TritonSampling(device.type, block=block).sample(logits.to(device), table, step)
    expected = TorchSampling().sample(logits, table, step)
    assert drawn[:, TOKEN].tolist() == expected[:, TOKEN].tolist()


def test_a_slot_beyond_32_bit_offsets(device):
    """The cache takes 8 GiB of addresses, of which a CPU touches a few pages."""
    geometry, last = architecture_of(8, 8, 128).geometry, 2**31 // (16 * 8 * 128)
    batch = made_up_batch([range(1)], np.array([[last]], np.int32), 9)
    kernels, inputs, _ = steps_for(geometry, device, FP16, batch)
    if device.type == "cuda":
        cache = kernels.new_cache(last + 1)
    else:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
        memory = mmap.mmap(-1, (last + 1) * 16 * kernels.cache_bytes_per_token, flags)
        cache = torch.frombuffer(memory, dtype=FP16).view(2, -1, 8, 128)
    step, qkv = kernels.step(inputs), noise(device, FP16, 1, 3 * 1024)
    attended = step.attend(step.rotate_and_cache(qkv, cache, None), cache, None)
    assert torch.equal(cache[1, last * 16].flatten(), qkv[0, 2048:])
    assert_close(attended, qkv[:, 2048:].float())
