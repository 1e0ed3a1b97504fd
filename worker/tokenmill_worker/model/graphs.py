"""Steps as recorded graphs, one for each of a few sizes.

A graph replays its launches with the addresses that it recorded. So every graph reads one fixed
buffer of inputs and writes one fixed buffer of logits, and a batch is padded to the next size.
Decode steps have their own graphs. The others, *mixed* steps, also launch attention's long tiles.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from tokenmill_worker.kernels.batch import Batch, Indices
from tokenmill_worker.kernels.gpu.inputs import Inputs, lay_out, padding, split, stage, tile_tokens
from tokenmill_worker.kernels.reference.forward import TorchKernels

Launches: TypeAlias = Callable[[], object]
Capture: TypeAlias = Callable[[Launches], Launches]
"""Records what a function launches, and returns a function that launches it again."""

_LARGEST_SIZE = 512  # beyond it a step takes so long that launching costs nothing
_MIXED_SIZES = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, _LARGEST_SIZE)
_MOST_MIXED_ROWS = 256  # of logits, which a graph computes whether they are wanted or not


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


@dataclass(frozen=True, slots=True)
class _Graph:
    blanks: list[Indices]
    """The fields of its `Inputs` but the tables, at their full sizes, as padding."""
    replay: Launches

    @property
    def size(self) -> int:
        return len(self.blanks[0])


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
        max_tokens: int = 0,
    ) -> None:
        """Captures `decode` on nothing but padding, which leaves the KV cache as it is.

        Mixed steps get graphs up to `max_tokens`.
        """
        self._kernels = kernels
        self._decode = decode  # a graph does not keep its weights and caches alive
        device, decode_sizes = kernels.device, graph_sizes(max_batch)
        mixed_sizes = sorted({min(size, max_tokens) for size in _MIXED_SIZES} - {0})
        shapes = [(size, False) for size in decode_sizes] + [(size, True) for size in mixed_sizes]
        blanks = {shape: self._padding(*shape, max_batch) for shape in shapes}
        num_words = max(len(stage(fields, device)) for fields in blanks.values())
        num_words += min(max_batch, _LARGEST_SIZE) * table_width
        self._words = torch.zeros(num_words, dtype=torch.int32, device=device)
        num_rows = max(decode_sizes[-1], min(max_tokens, _MOST_MIXED_ROWS))
        self._logits = torch.empty((num_rows, vocab_size), dtype=torch.float32, device=device)
        self._graphs: dict[bool, list[_Graph]] = {False: [], True: []}  # by whether mixed
        # The largest goes first, so that the others fit in the memory that it leaves in the pool.
        for size, is_mixed in sorted(shapes, reverse=True):
            fields = blanks[size, is_mixed]
            self._fill(stage(fields, device))
            inputs = Inputs(*split(self._words, fields))
            logits = self._logits[: len(inputs.logit_rows)]
            replay = capture(partial(_decode_to, logits, decode, inputs))
            self._graphs[is_mixed].insert(0, _Graph(fields[:-1], replay))

    def replay(self, batch: Batch) -> Tensor | None:
        """The batch's logits, or None if no graph can take it."""
        num_tokens = len(batch.token_ids)
        graphs = self._graphs[num_tokens >= len(batch.query_starts)]
        place = bisect_left(graphs, num_tokens, key=lambda graph: graph.size)
        if place == len(graphs):
            return None
        *fields, tables = lay_out(batch, self._kernels.geometry, self._kernels.block_size)
        pairs = list(zip(fields, graphs[place].blanks, strict=True))
        if any(field.size > blank.size for field, blank in pairs):
            return None
        padded = [np.concatenate([field.ravel(), blank[field.size :]]) for field, blank in pairs]
        staged = stage([*padded, tables], self._kernels.device)
        if len(staged) > len(self._words):
            return None
        self._fill(staged)
        graphs[place].replay()
        return self._logits[: len(batch.logit_rows)]

    def _padding(self, size: int, is_mixed: bool, max_batch: int) -> list[Indices]:
        if not is_mixed:
            return padding(size, size, size, 0)
        short, long = tile_tokens(self._kernels.geometry)
        # Each run that is too long for a short tile may end in a long one that is not full.
        num_long = size // long + min(size // (short + 1), max_batch)
        return padding(size, min(size, _MOST_MIXED_ROWS), min(size, max_batch), num_long)

    def _fill(self, staged: Tensor) -> None:
        self._words[: len(staged)].copy_(staged, non_blocking=True)


def _decode_to(logits: Tensor, decode: Callable[[Inputs], Tensor], inputs: Inputs) -> None:
    logits.copy_(decode(inputs))
