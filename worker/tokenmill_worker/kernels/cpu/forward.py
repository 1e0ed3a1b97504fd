"""The CPU kernel set: float32 arithmetic on weights as narrow as the checkpoint's, or int8."""

import itertools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch

from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.kernels.cpu.cache import cache_dtype
from tokenmill_worker.kernels.cpu.layout import BLOCK_SIZE, lay_out
from tokenmill_worker.kernels.cpu.memory import Arena
from tokenmill_worker.kernels.cpu.packing import Panels, pack
from tokenmill_worker.kernels.cpu.program import Program
from tokenmill_worker.kernels.cpu.recorder import Array, Recorder, Rows
from tokenmill_worker.kernels.cpu.team import Team
from tokenmill_worker.kernels.cpu.tiles import SPAN
from tokenmill_worker.kernels.interface import Geometry, Projection, Step

CpuDecoder: TypeAlias = Callable[[Step[Panels, Array, Array, Rows]], Rows]


class CpuKernels:
    block_size = BLOCK_SIZE

    def __init__(
        self, geometry: Geometry, *, threads: int | None, int8: bool, max_step_tokens: int
    ) -> None:
        """A step of more than `max_step_tokens` works too, after its buffers have grown."""
        self._geometry = geometry
        self._threads = threads
        self._int8 = int8
        self._max_step_tokens = max_step_tokens
        self._head_items = geometry.head_dim + -geometry.head_dim % SPAN
        self._arena = Arena()
        self._layers = itertools.count()

    @property
    def cache_bytes_per_token(self) -> int:
        return self._geometry.num_kv_heads * 2 * self._head_items * cache_dtype(self._int8).itemsize

    def pack_matrix(self, projection: Projection) -> Panels:
        return pack(self._arena, [projection], self._int8)

    def pack_gated(self, gate: Projection, up: Projection) -> Panels:
        return pack(self._arena, [gate, up], self._int8)

    def pack_vector(self, weight: torch.Tensor) -> Array:
        packed = self._arena.zeros(tuple(weight.shape), np.float32)
        packed[:] = weight.float().numpy()
        return packed

    def new_cache(self, num_blocks: int) -> Array:
        """The first write to a huge page can take milliseconds. Layers skip a few blocks each, a
        64th of the cache at most, so that they do not all reach a new page in the same step."""
        skipped = next(self._layers) % max(num_blocks // 64, 1)
        shape = skipped + num_blocks, self._geometry.num_kv_heads, 2, BLOCK_SIZE * self._head_items
        return self._arena.zeros(shape, cache_dtype(self._int8))[skipped:]

    def bind(self, decoder: CpuDecoder) -> Callable[[Batch], torch.Tensor]:
        team = Team(self._threads)
        return _Replay(decoder, self._geometry, self._int8, team, self._max_step_tokens)


class _Replay:
    """Records the decoder once, and then runs each batch without coming back to Python."""

    def __init__(
        self, decoder: CpuDecoder, geometry: Geometry, int8: bool, team: Team, capacity: int
    ) -> None:
        self._decoder = decoder
        self._geometry = geometry
        self._int8 = int8
        self._team = team
        self._record(capacity)
        # An empty batch compiles or loads the rest, so that no request waits for it.
        nothing = np.zeros(0, np.int32)
        self(Batch(nothing, nothing, np.zeros(1, np.int32), nothing.reshape(0, 1), nothing))

    def __call__(self, batch: Batch) -> torch.Tensor:
        group = self._geometry.num_heads // self._geometry.num_kv_heads
        layout, unit_counts = lay_out(batch, self._vocab_size, self._num_blocks, group)
        if layout.num_tokens > len(self._logits):
            self._record(1 << (layout.num_tokens - 1).bit_length())
        self._program.run(layout, unit_counts)
        return torch.from_numpy(self._logits[: layout.num_logit_rows])

    def _record(self, capacity: int) -> None:
        recorder = Recorder(self._geometry, self._int8, capacity)
        self._logits = self._decoder(recorder).content
        self._vocab_size, self._num_blocks = recorder.vocab_size, recorder.num_blocks
        floats = recorder.scratch_floats + -recorder.scratch_floats % SPAN
        scratch = Arena().zeros((self._team.threads, floats), np.float32)
        self._program = Program(recorder.stages, self._team, scratch)
