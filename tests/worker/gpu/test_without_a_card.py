"""What the host decides by itself."""

import os
import subprocess
import sys
import tracemalloc
from array import array
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.gpu.steps import batch_of, count_operations
from tests.support.checkpoints import make_checkpoint
from tests.worker.engine.driver import ids_of, make_engine, make_job, run_all, run_one
from tests.worker.gpu.on_device.shapes import architecture_of
from tokenmill.catalog import open_model
from tokenmill.errors import StartupError
from tokenmill.settings import WorkerSettings
from tokenmill_worker.engine import build
from tokenmill_worker.kernels.batch import Batch, Tables
from tokenmill_worker.kernels.gpu.inputs import lay_out, stage
from tokenmill_worker.kernels.reference.attention import weigh_ungrouped
from tokenmill_worker.kernels.reference.forward import TorchKernels
from tokenmill_worker.kernels.reference.sampling import TorchSampling
from tokenmill_worker.loading.gpu import GpuLoader, Limits
from tokenmill_worker.loading.loader import NativeModel
from tokenmill_worker.model.architecture import read_architecture
from tokenmill_worker.model.graphs import graph_sizes
from tokenmill_worker.model.runner import Runner
from tokenmill_worker.model.synthetic import LLAMA_8B, made_up_batch, random_decoder
from tokenmill_worker.sampling import sampler
from tokenmill_worker.scheduling.packing import pack
from tokenmill_worker.scheduling.sequence import Chunk
from tokenmill_worker.selfcheck.comparison import compare
from tokenmill_worker.selfcheck.sampling import compare_sampler

CPU, GIB, ROOT = torch.device("cpu"), 2**30, Path(__file__).parents[3]


@pytest.fixture
def tiny(tmp_path):
    return open_model(str(make_checkpoint(tmp_path)))


def load(monkeypatch, architecture, free, total, kernels="torch", reserved=(0, 0, 0, 0), **limits):
    """`reserved` is what torch holds: at first, in the largest step, after it and at last."""
    monkeypatch.setattr(torch.cuda, "memory_reserved", iter(reserved).__next__)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, total))
    loader = GpuLoader(architecture, CPU, torch.bfloat16, Limits(2, 16, 64, **limits))
    return loader, loader.load(lambda chosen: random_decoder(architecture, chosen, CPU), kernels)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 60)), min_size=1, max_size=6))
def test_tiles_cover_each_token_once_and_stay_within_their_sequence(spans):
    tables = np.arange(48, dtype=np.int32).reshape(6, 8)
    batch = made_up_batch([range(start, start + count) for start, count in spans], tables, 9)
    *_, short, long, _ = lay_out(batch, architecture_of(heads=3).geometry, 16)
    covered = []
    for tiles, most in ((short, 16 // 3), (long, 64 // 3)):
        for first, count, position, table in tiles.reshape(-1, 4):
            start, end = batch.query_starts[table // 8 :][:2]
            assert start <= first < first + count <= min(end, first + most)
            assert position == batch.positions[first]
            covered += range(first, first + count)
    assert sorted(covered) == list(range(len(batch.token_ids)))


def test_a_long_sequence_costs_the_host_only_its_own_blocks():
    chunks = []
    for length in [128_000] + [512] * 255:
        blocks = array("i", range(length // 16))
        sequence = SimpleNamespace(token_ids=[0] * length, blocks=blocks, is_short=False)
        chunks.append(Chunk(sequence, length - 1, length, 1))
    tracemalloc.start()
    staged = stage(lay_out(pack(chunks), architecture_of().geometry, 16), CPU)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    table_bytes = 4 * (8000 + 255 * 32)  # padded to the longest, they would take 8 MB
    assert table_bytes < staged.nbytes < 1.2 * table_bytes and peak < 3 * table_bytes


@given(st.lists(st.lists(st.integers(1, 99), min_size=1), min_size=1))
def test_a_batch_still_offers_padded_tables(rows):
    starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
    batch = Batch(None, None, None, Tables(np.concatenate(rows, dtype=np.int32), starts), None)
    width = max(map(len, rows))
    assert batch.block_tables.tolist() == [row + [0] * (width - len(row)) for row in rows]


def test_the_benchmark_counts_the_operations_that_torch_counts():
    """One token, so that no position is masked."""
    architecture = architecture_of(num_hidden_layers=2)
    kernels = TorchKernels(architecture.geometry, CPU, torch.float32)
    runner = Runner(random_decoder(architecture, kernels, CPU), kernels, 2)
    runs = [range(31, 32)]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        runner.forward(batch_of(runner, architecture, runs))
    assert count_operations(architecture, runs) == counter.get_total_flops()


@given(st.integers(1, 512))
def test_graphs_reach_the_largest_batch_and_never_double_one(max_batch):
    sizes = graph_sizes(max_batch)
    assert (sizes[0], sizes[-1]) == (1, max_batch)
    assert all(small < large <= 2 * small for small, large in pairwise(sizes))


@pytest.mark.parametrize(("free", "cache"), [(6.25, 0.2), (3, 0.2), (1.35, 0.1)])
def test_the_cache_takes_what_is_left_of_the_share_beside_other_processes(monkeypatch, free, cache):
    options = {"reserved": (0, 2 * GIB, GIB, GIB), "utilization": 0.4}
    _, runner = load(monkeypatch, architecture_of(), int(free * GIB), 8 * GIB, **options)
    # 3.2 GiB, less 1.75 in use, 1 for a step and a quarter for the sampler.
    assert runner.caches[0].nbytes == pytest.approx(cache * GIB, rel=0.001)


def test_the_twin_attends_on_cuda_as_it_does_on_a_cpu():
    generator = torch.Generator().manual_seed(0)
    queries = torch.randn(2, 6, 5, 8, generator=generator)
    keys, values = torch.randn(2, 2, 2, 5, 8, generator=generator)
    visible = torch.ones(2, 1, 5, 5, dtype=torch.bool).tril()
    expected = scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
    torch.testing.assert_close(weigh_ungrouped(queries, keys, values, visible), expected)


def test_weights_that_do_not_fit_are_refused_before_they_are_read(monkeypatch):
    with pytest.raises(StartupError, match=r"90% of the GPU's 16.0 GiB.*is free.*need 15.0 GiB"):
        load(monkeypatch, read_architecture(LLAMA_8B), 15 * GIB, 16 * GIB)


def test_a_cache_that_does_not_fit_is_refused(monkeypatch):
    with pytest.raises(StartupError, match=r"KV cache of 8388608 tokens \(2.0 GiB\)"):
        load(monkeypatch, architecture_of(), GIB, GIB, cache_tokens=2**23)


def test_a_stray_token_fails_its_job_before_it_reaches_the_device(monkeypatch, tiny):
    _, runner = load(monkeypatch, architecture_of(), GIB, GIB, cache_tokens=64)
    jobs = [make_job(tiny, [301], id="stray"), make_job(tiny, [3], id="sound", ignore_eos=True)]
    logs = run_all(make_engine(tiny, runner), jobs)
    assert "not in the vocabulary" in logs["stray"][-1].message
    assert len(ids_of(logs["sound"])) == 12


def test_a_fatal_cuda_error_leaves_the_engine(monkeypatch, tiny):
    def fault(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    _, runner = load(monkeypatch, architecture_of(), GIB, GIB, cache_tokens=64)
    monkeypatch.setattr(torch.Tensor, "float", fault)
    with pytest.raises(torch.AcceleratorError):
        run_one(make_engine(tiny, runner), make_job(tiny, [3]))


def test_a_kernel_that_breaks_the_device_stops_the_start(monkeypatch):
    def fault():
        raise torch.AcceleratorError("CUDA error: misaligned address")

    monkeypatch.setattr(torch.cuda, "synchronize", fault)
    with pytest.raises(StartupError, match=r"check of rope.*misaligned.*--kernels torch"):
        compare("rope", torch.device("cuda"), fault, 1.0)


def test_with_no_triton_and_a_wrong_sampler_the_twins_serve_and_are_counted(monkeypatch, tiny):
    class Flattening(TorchSampling):
        def sample(self, logits, table, step):
            return super().sample(logits * 0.99, table, step)

    def load_model(*_, **__):
        loader, runner = load(monkeypatch, architecture_of(), GIB, GIB, "auto", cache_tokens=64)
        return NativeModel(runner.num_blocks, runner.block_size, runner.forward, loader.fallbacks)

    monkeypatch.setitem(sys.modules, "tokenmill_worker.kernels.gpu.forward", None)
    monkeypatch.setattr(sampler, "tuned_kernels", lambda *_: Flattening())
    monkeypatch.setattr(sampler, "compare_sampler", lambda *it: compare_sampler(*it[:2], CPU))
    engine = build.build_engine(tiny, WorkerSettings(), "cuda", load_model)
    assert engine.stats.kernel_fallbacks == 5
    assert len(ids_of(run_one(engine, make_job(tiny, [3], ignore_eos=True)))) == 12


def test_gpu_check_says_that_there_is_no_gpu():
    finished = subprocess.run(
        ["make", "--silent", "gpu-check", f"GPU_PYTHON={sys.executable}"],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert finished.returncode != 0
    assert finished.stderr.startswith("gpu-check cannot run: torch finds no CUDA GPU\n")
