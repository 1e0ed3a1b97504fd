"""Padding and fixed buffers. Without a card a replay calls again what was captured."""

import numpy as np
import pytest
import torch

from tests.worker.gpu.on_device.shapes import architecture_of
from tokenmill_worker.kernels.gpu.forward import TritonKernels
from tokenmill_worker.model.runner import Runner
from tokenmill_worker.model.synthetic import made_up_batch, random_decoder

TABLES = np.arange(16, dtype=np.int32).reshape(4, 4)


@pytest.fixture
def runners(device, dtype):
    """One with graphs and one without, on equal caches."""
    architecture = architecture_of()
    kernels = TritonKernels(architecture.geometry, device, dtype)
    decoder = random_decoder(architecture, kernels, device)
    graphed, plain = Runner(decoder, kernels, TABLES.size), Runner(decoder, kernels, TABLES.size)
    graphed.caches[0].copy_(plain.caches[0].normal_())
    graphed.capture(kernels, max_batch=4, context_length=64, max_tokens=32)
    return graphed, plain


@pytest.mark.parametrize(
    "steps",
    [
        [[range(p, p + 1) for p in places] for places in [(3, 15, 16, 60), (4, 16, 17), (5,)]],
        # Of three heads to a group, five tokens fill a short tile, and 21 a long one.
        [[range(22), range(9, 15), range(60, 61), range(3, 6)], [range(30, 37)], [range(2)]],
    ],
    ids=["decode", "mixed"],
)
def test_padding_touches_no_block_and_a_replay_keeps_nothing_of_the_last(runners, dtype, steps):
    graphed, plain = runners
    assert torch.equal(graphed.caches[0], plain.caches[0])
    tolerance = 1e-4 if dtype is torch.float32 else 0.1
    for runs in steps:
        batch = made_up_batch(runs, TABLES[:, : max(run[-1] for run in runs) // 16 + 1], 301)
        logits, expected = graphed.graphs.replay(batch), plain.forward(batch)
        torch.testing.assert_close(logits, expected, rtol=0, atol=tolerance)
        torch.testing.assert_close(graphed.caches, plain.caches, rtol=0, atol=tolerance)


def test_what_no_graph_can_take_is_left_to_plain_launches(runners):
    graphs = runners[0].graphs
    assert graphs.replay(made_up_batch([range(33)], TABLES, 301)) is None
    assert graphs.replay(made_up_batch([range(1)] * 5, TABLES.reshape(8, 2), 301)) is None
    assert graphs.replay(made_up_batch([range(1)], np.zeros((1, 999), np.int32), 301)) is None
