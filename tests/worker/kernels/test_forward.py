"""The CPU kernels against their torch twins, and both against NaNs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import make_checkpoint
from tests.worker.model.driver import load, logits_alone, make_batch, random_tokens
from tokenmill_worker.kernels.interface import Geometry, Projection
from tokenmill_worker.kernels.reference.forward import TorchKernels, TorchStep

POISON = 300
STORAGES = {
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
    "float32": (torch.float32, None),
    "int8": (torch.bfloat16, "int8"),
}
CASES = [
    *zip(["llama", "mistral", "qwen2", "qwen3"], STORAGES, strict=True),
    *((family, "int8") for family in ["granitemoehybrid", "smollm3", "gemma3_text", "phi3"]),
]


def mixed_logits(model):
    """A prefill of two sequences, and then a step with their decodes and two more prefills."""
    tables = np.arange(model.num_blocks)[::-1].reshape(4, -1)
    first = [(random_tokens(170, 0), 0, tables[0]), (random_tokens(131, 1), 0, tables[1])]
    second = [([7], 170, tables[0]), (random_tokens(33, 2), 0, tables[2])]
    second += [([9], 131, tables[1]), ([4], 0, tables[3])]
    return torch.cat([model.forward(make_batch(runs)).clone() for runs in (first, second)])


@pytest.mark.parametrize(("family", "storage"), CASES)
def test_the_cpu_kernels_match_their_twins(tmp_path, family, storage):
    dtype, quantize = STORAGES[storage]
    folder = make_checkpoint(tmp_path, family, dtype=dtype)
    tuned, twin = (load(folder, kernels=name, quantize=quantize) for name in ("auto", "torch"))
    # The twin has int8's weights, but rounds neither activations nor the cache to 16 bits.
    tolerance = 3e-2 if quantize else 1e-4
    torch.testing.assert_close(mixed_logits(tuned), mixed_logits(twin), rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """A model with one token whose embedding is NaN."""
    folder = make_checkpoint(tmp_path_factory.mktemp("poisoned"), "qwen2")
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][POISON] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}, {"kernels": "torch"}], ids=str)
def test_a_nan_reaches_neither_batch_mates_nor_a_blocks_next_owner(poisoned, options):
    model = load(poisoned, **options)
    expected = mixed_logits(model)
    assert logits_alone(model, [POISON] * model.num_blocks * model.block_size).isnan().all()
    assert torch.equal(mixed_logits(model), expected)

    def beside(token):
        runs = [([1, 2, 3], 0, [0]), ([token] * 3, 0, [1]), ([4], 0, [2])]
        return model.forward(make_batch(runs)).clone()

    clean, dirty = beside(5), beside(POISON)
    assert dirty[3:6].isnan().all()
    assert torch.equal(dirty[[0, 1, 2, 6]], clean[[0, 1, 2, 6]])


def test_a_nan_does_not_reach_back_into_a_prefix_that_others_may_share(poisoned):
    model, prefix = load(poisoned), random_tokens(41)
    assert torch.equal(logits_alone(model, [*prefix, POISON])[:-1], logits_alone(model, prefix))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_step_may_want_no_logits(poisoned, kernels):
    model, tokens = load(poisoned, kernels=kernels), random_tokens(9)
    assert model.forward(make_batch([(tokens[:8], 0, [3])], [])).shape == (0, 301)
    last = model.forward(make_batch([(tokens[8:], 8, [3])])).clone()
    torch.testing.assert_close(last, logits_alone(model, tokens)[8:], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("token_ids", [1, 301], "vocabulary"),
        ("token_ids", [-1, 1], "vocabulary"),
        ("positions", [0, 2], "not consecutive"),
        ("positions", [31, 32], "beyond its block table"),
        ("query_starts", [0, 3], "query_starts"),
        ("block_tables", [[32]], "block that the cache does not have"),
        ("logit_rows", [2], "logit_rows"),
        ("logit_rows", [1, 1], "logit_rows"),
        ("is_short", [1, 1], "is_short"),
    ],
)
def test_a_malformed_batch_is_refused_before_it_can_touch_memory(poisoned, field, value, message):
    batch = replace(make_batch([([1, 2], 0, [0])]), **{field: np.array(value, np.int32)})
    with pytest.raises(ValueError, match=message):
        load(poisoned).forward(batch)


def test_the_twins_run_in_bfloat16_as_they_do_on_cuda():
    geometry = Geometry(4, 2, 8, 1e-5, (1.0, 0.1, 0.01, 0.001), 1.0)
    generator = torch.Generator().manual_seed(0)
    table, qkv = (torch.randn(shape, generator=generator) for shape in [(256, 16), (64, 16)])
    batch = make_batch([(random_tokens(20), 0, [1, 0]), ([3], 0, [2])])

    def attended(dtype):
        kernels = TorchKernels(geometry, torch.device("cpu"), dtype)
        step, cache = TorchStep(kernels, batch), kernels.new_cache(3)
        rows = step.embed(kernels.pack_matrix(Projection(table)))
        rows, _ = step.add_norm(rows, None, kernels.pack_vector(torch.full((16,), 0.2)))
        rows = step.linear(rows, kernels.pack_matrix(Projection(qkv)))
        return step.attend(step.rotate_and_cache(rows, cache, None), cache, None)

    expected = attended(torch.float32).bfloat16()
    torch.testing.assert_close(attended(torch.bfloat16), expected, rtol=0, atol=0.05)
