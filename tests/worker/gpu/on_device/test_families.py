"""The families that need more of the Triton kernels than Llama does."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from tests.support.checkpoints import SHORT_CONTEXT, make_checkpoint
from tokenmill.catalog import open_model
from tokenmill_worker.kernels.gpu import inputs
from tokenmill_worker.kernels.gpu.forward import TritonKernels, TritonStep
from tokenmill_worker.model.architecture import read_architecture
from tokenmill_worker.model.checkpoint import Checkpoint
from tokenmill_worker.model.runner import Runner
from tokenmill_worker.model.synthetic import made_up_batch
from tokenmill_worker.model.weights import WeightReader
from tokenmill_worker.selfcheck.forward import Probe

SMALL = {"num_attention_heads": 3, "num_key_value_heads": 1, "num_hidden_layers": 2}
TABLES = np.arange(6, dtype=np.int32).reshape(2, 3)


def tiny_architecture(folder, family):
    return read_architecture(open_model(str(make_checkpoint(folder, family, **SMALL))).config)


@pytest.mark.parametrize("family", ["granitemoehybrid", "smollm3", "gemma3_text", "phi3"])
def test_a_prefill_and_a_graph_match_transformers(device, dtype, tmp_path, family):
    """For LongRoPE, one sequence is long and the other is short."""
    architecture = tiny_architecture(tmp_path, family)
    kernels = TritonKernels(architecture.geometry, device, dtype)
    decoder = WeightReader(Checkpoint(tmp_path), architecture, kernels).read_decoder()
    runner = Runner(decoder, kernels, TABLES.size)
    runner.capture(kernels, max_batch=2, context_length=48)
    long, short = SHORT_CONTEXT + 1, 9
    prefill, decode = (
        replace(made_up_batch(runs, TABLES, 301), is_short=np.array([False, True]))
        for runs in ([range(long), range(short)], [range(long, long + 1), range(short, short + 1)])
    )
    logits = torch.cat([runner.forward(prefill), runner.graphs.replay(decode)]).cpu()
    token_ids = torch.tensor([*prefill.token_ids, *decode.token_ids]).long()
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    most, mean = (1e-3, 1e-4) if dtype is torch.float32 else (0.5, 0.05)
    for rows in ([*range(long), -2], [*range(long, long + short), -1]):
        with torch.no_grad():
            errors = (logits[rows] - plain(token_ids[None, rows], use_cache=False).logits[0]).abs()
        assert errors.max() < most and errors.mean() < mean


def take_the_first_rope(monkeypatch):
    rotate = TritonStep.rotate_and_cache
    monkeypatch.setattr(TritonStep, "rotate_and_cache", lambda *given: rotate(*given[:4]))


def lose_the_short_marks(monkeypatch):
    monkeypatch.setattr(inputs, "SHORT", 0)


@pytest.mark.parametrize(
    ("family", "damage"), [("gemma3_text", take_the_first_rope), ("phi3", lose_the_short_marks)]
)
def test_the_check_at_start_covers_every_rope(device, dtype, tmp_path, monkeypatch, family, damage):
    probe = Probe(tiny_architecture(tmp_path, family), device, dtype)
    check = partial(probe._compare, "rope", partial(probe._run_alone, "rope"))
    assert check().passed
    damage(monkeypatch)
    outcome = check()
    assert not outcome.passed and outcome.detail.startswith("error")
