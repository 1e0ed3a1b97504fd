"""Single steps through the runner, against what the card's memory and arithmetic allow."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from benchmarks.gpu.meter import Meter
from tokenmill_worker.kernels.batch import Batch, Tables
from tokenmill_worker.loading.capacity import count_weights
from tokenmill_worker.model.architecture import Architecture
from tokenmill_worker.model.runner import Runner
from tokenmill_worker.model.synthetic import made_up_batch, wanting_last_logits

Runs: TypeAlias = Sequence[range]
"""The positions that each sequence of a step computes. All before them are cached."""


def decoding(count: int, context: int) -> list[range]:
    return [range(context, context + 1)] * count


STEPS: dict[str, Runs] = {
    "decode, 1 at 512": decoding(1, 512),
    "decode, 8 at 512": decoding(8, 512),
    "decode, 64 at 512": decoding(64, 512),
    "decode, 256 at 512": decoding(256, 512),
    "decode, 1 at 32,768": decoding(1, 32_768),
    "decode, 63 at 512 and 1 at 100,000": decoding(63, 512) + decoding(1, 100_000),
    "mixed, 63 at 512 and a prompt of 128": [*decoding(63, 512), range(128)],
    "mixed, 63 at 512 and a prompt of 2,048": [*decoding(63, 512), range(2048)],
    "prefill, 1 prompt of 128": [range(128)],
    "prefill, 32 prompts of 128": [range(128)] * 32,
    "prefill, 1 prompt of 4,096": [range(4096)],
    "prefill, 4,096 tokens after 28,672": [range(28_672, 32_768)],
}


def describe_step(meter: Meter, runner: Runner, architecture: Architecture, runs: Runs) -> str:
    seconds = meter.time(partial(runner.forward, batch_of(runner, architecture, runs)))
    # A step reads every matrix once, but only a few rows of the embedding.
    weights = count_weights(replace(architecture, tied_embeddings=True))
    cached = sum(run.stop for run in runs) * sum(cache[:, 0].nbytes for cache in runner.caches)
    memory = (weights * meter.dtype.itemsize + cached) / meter.bandwidth / seconds
    arithmetic = count_operations(architecture, runs) / meter.matrix_rate / seconds
    shares = f"{memory:.0%} of the roofline, {arithmetic:.0%} of the matrix rate"
    return f"{seconds * 1e3:.2f} ms, {shares}"


def batch_of(runner: Runner, architecture: Architecture, runs: Runs) -> Batch:
    """Its blocks are scattered, as in a cache that has been in use for a while."""
    starts = np.cumsum([0, *(-(-run.stop // runner.block_size) for run in runs)], dtype=np.int32)
    blocks = np.random.default_rng(0).permutation(runner.num_blocks).astype(np.int32)
    tables = Tables(blocks[: starts[-1]], starts)
    batch = wanting_last_logits(made_up_batch(runs, tables.padded(), architecture.vocab_size))
    return replace(batch, block_tables=tables)


def count_operations(architecture: Architecture, runs: Runs) -> int:
    """Those of the matrix products that a step cannot do without, for layers with no window."""
    geometry, hidden = architecture.geometry, architecture.hidden_size
    queries, num_layers = geometry.num_heads * geometry.head_dim, len(architecture.windows)
    qkv = hidden * (queries + 2 * geometry.num_kv_heads * geometry.head_dim)
    rest = hidden * (queries + 3 * architecture.intermediate_size)
    # The last layer's attention and MLP are needed only for the rows that give logits.
    for_token = num_layers * qkv + (num_layers - 1) * rest
    for_row = rest + hidden * architecture.vocab_size
    pairs = sum((num_layers - 1) * (sum(run) + len(run)) + run.stop for run in runs)
    return 2 * (sum(map(len, runs)) * for_token + len(runs) * for_row + pairs * 2 * queries)
