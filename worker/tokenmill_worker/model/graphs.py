"""Decode steps as recorded graphs, one for each of a few batch sizes.

A graph replays its launches with the addresses that it recorded. So every graph reads one fixed
buffer of inputs and writes one fixed buffer of logits, and a batch is padded to the next size.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from tokenmill_worker.kernels.batch import Batch, Indices
from tokenmill_worker.kernels.gpu.inputs import PADDING, Inputs, lay_out, split, stage
from tokenmill_worker.kernels.reference.forward import TorchKernels

Launches: TypeAlias = Callable[[], object]
Capture: TypeAlias = Callable[[Launches], Launches]
"""Records what a function launches, and returns a function that launches it again."""

_LARGEST_SIZE = 512  # beyond it a step takes so long that launching costs nothing


def graph_sizes(max_batch: int) -> list[int]:
    largest = min(max_batch, _LARGEST_SIZE)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, _LARGEST_SIZE, 32))
    return [size for size in sizes if size < largest] + [largest]


def capture_for(device: torch.device) -> Capture:
    """Off CUDA a replay is a second call, which still sees only the fixed buffers."""
    return CudaCapture() if device.type == "cuda" else lambda launches: launches


class CudaCapture:
    """Its graphs share their memory, so they must be replayed one at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, launches: Launches) -> Launches:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # torch does not restore the stream after a capture that fails, but this block does.
        with torch.cuda.stream(self._stream):
            # Loading a kernel and making cuBLAS's workspace for a stream cannot be recorded.
            launches()
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"
            ):
                launches()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph.replay


class DecodeGraphs:
    def __init__(
        self,
        decode: Callable[[Inputs], Tensor],
        kernels: TorchKernels,
        capture: Capture,
        *,
        vocab_size: int,
        max_batch: int,
        table_width: int,
    ) -> None:
        """Captures `decode` on nothing but padding, which leaves the KV cache as it is."""
        self._kernels = kernels
        self._decode = decode  # a graph does not keep its weights and caches alive
        self._sizes = graph_sizes(max_batch)
        device, largest = kernels.device, self._sizes[-1]
        nothing = np.zeros(0, np.int32)
        empty = Batch(nothing, nothing, np.zeros(1, np.int32), nothing.reshape(0, 1), nothing)
        num_words = len(stage(self._lay_out(empty, largest), device)) + largest * table_width
        self._words = torch.zeros(num_words, dtype=torch.int32, device=device)
        self._logits = torch.empty((largest, vocab_size), dtype=torch.float32, device=device)
        self._replays: dict[int, Launches] = {}
        # The largest goes first, so that the others fit in the memory that it leaves in the pool.
        for size in reversed(self._sizes):
            fields = self._lay_out(empty, size)
            self._fill(stage(fields, device))
            inputs = Inputs(*split(self._words, fields))
            self._replays[size] = capture(partial(_decode_to, self._logits[:size], decode, inputs))

    def replay(self, batch: Batch) -> Tensor | None:
        """The batch's logits, or None if no graph can take it."""
        count = len(batch.block_tables)
        if not len(batch.token_ids) == len(batch.logit_rows) == count <= self._sizes[-1]:
            return None
        size = self._sizes[bisect_left(self._sizes, count)]
        staged = stage(self._lay_out(batch, size), self._kernels.device)
        if len(staged) > len(self._words):
            return None
        self._fill(staged)
        self._replays[size]()
        return self._logits[:count]

    def _lay_out(self, batch: Batch, size: int) -> list[Indices]:
        return lay_out(_pad(batch, size), self._kernels.geometry, self._kernels.block_size)

    def _fill(self, staged: Tensor) -> None:
        self._words[: len(staged)].copy_(staged, non_blocking=True)


def _decode_to(logits: Tensor, decode: Callable[[Inputs], Tensor], inputs: Inputs) -> None:
    logits.copy_(decode(inputs))


def _pad(batch: Batch, size: int) -> Batch:
    if len(batch.token_ids) == size:
        return batch

    def extended(rows: Indices, filler: int) -> Indices:
        padding = np.full((size - len(rows), *rows.shape[1:]), filler, np.int32)
        return np.concatenate([rows, padding])

    starts = np.arange(size + 1, dtype=np.int32)
    token_ids, positions = extended(batch.token_ids, 0), extended(batch.positions, PADDING)
    return Batch(token_ids, positions, starts, extended(batch.block_tables, 0), starts[:-1])
