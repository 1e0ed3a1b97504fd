"""The CPU set's `Step`: it computes nothing, but notes a stage for each kernel call."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenmill_worker.kernels.cpu import attention, matrices, operands, rotary
from tokenmill_worker.kernels.cpu.layout import BLOCK_SIZE, Unit
from tokenmill_worker.kernels.cpu.memory import Arena
from tokenmill_worker.kernels.cpu.packing import Panels
from tokenmill_worker.kernels.cpu.program import Stage
from tokenmill_worker.kernels.cpu.tiles import SPAN, TILE_ROWS
from tokenmill_worker.kernels.interface import Geometry, Rope

Array: TypeAlias = npt.NDArray[np.floating[Any]]

_NO_WINDOW = 2**31


@dataclass(frozen=True, slots=True)
class Rows:
    content: Array  # [capacity, width], or wider if tiled
    width: int
    selected: bool = False
    """Whether these are the logit rows, or all tokens."""
    tiled: bool = False
    """Whether they are in tile order, for a matrix to read."""

    @property
    def unit(self) -> Unit:
        return Unit.LOGIT_ROW if self.selected else Unit.TOKEN


class Recorder:
    def __init__(self, geometry: Geometry, int8: bool, capacity: int) -> None:
        """The stages will serve any batch of up to `capacity` tokens."""
        self.stages: list[Stage] = []
        self.scratch_floats = TILE_ROWS * SPAN
        self.vocab_size = 0
        self.num_blocks = 0
        self._geometry = geometry
        self._heads = geometry.num_heads, geometry.num_kv_heads, geometry.head_dim
        self._int8 = int8
        self._capacity = capacity + -capacity % TILE_ROWS
        self._arena = Arena()
        self._buffers: dict[tuple[str, int], Array] = {}
        self._scales = np.ones(self._capacity, np.float32)  # written only for int16 rows
        self._turns = [self._compute_turns(rope) for rope in geometry.ropes]

    def embed(self, table: Panels, scale: float = 1.0) -> Rows:
        self.vocab_size = table.outputs
        target = self._buffer("embed", table.inputs)
        arguments = matrices.EmbedArguments(
            table.content, table.content.shape[1], table.inputs, target, float(scale)
        )
        self.stages.append(Stage(matrices.embed_stage(table.storage), arguments, Unit.TOKEN))
        return Rows(target, table.inputs)

    def norm(self, update: Rows, weight: Array) -> Rows:
        epsilon = self._geometry.norm_epsilon
        arguments = operands.UpdateNormArguments(update.content, update.width, weight, epsilon)
        self.stages.append(Stage(operands.norm_update, arguments, update.unit))
        return update

    def add_norm(self, update: Rows, residual: Rows | None, weight: Array) -> tuple[Rows, Rows]:
        total = residual or Rows(self._buffer("sum", update.width), update.width, update.selected)
        normed, operand = self._operand_for(update)
        arguments = operands.NormArguments(
            **operand._asdict(),
            residual=total.content,
            has_residual=residual is not None,
            weight=weight,
            epsilon=self._geometry.norm_epsilon,
        )
        self.stages.append(Stage(operands.add_norm, arguments, update.unit))
        self.scratch_floats = max(self.scratch_floats, update.width)
        return normed, total

    def linear(self, rows: Rows, matrix: Panels) -> Rows:
        return self._multiply(rows, matrix, gated=False)

    def gated_linear(self, rows: Rows, matrix: Panels) -> Rows:
        return self._multiply(rows, matrix, gated=True)

    def rotate_and_cache(
        self, qkv: Rows, cache: Array, norms: tuple[Array, Array] | None, rope: int = 0
    ) -> Rows:
        self.num_blocks = len(cache)
        weights: tuple[Any, Any] = norms or (0, 0)
        described, epsilon = (cache, cache.itemsize, *self._heads), self._geometry.norm_epsilon
        arguments = rotary.RotateArguments(
            qkv.content, self._turns[rope], *described, norms is not None, *weights, epsilon
        )
        self.stages.append(Stage(rotary.rotate_and_cache, arguments, Unit.TOKEN))
        return qkv

    def attend(self, queries: Rows, cache: Array, window: int | None) -> Rows:
        heads, kv_heads, head_dim = self._heads
        target = self._buffer("attend", heads * head_dim)
        described, gain = (cache, cache.itemsize, *self._heads), self._geometry.attention_gain
        arguments = attention.AttentionArguments(
            queries.content, *described, window or _NO_WINDOW, target, float(gain)
        )
        self.stages.append(
            Stage(attention.attend, arguments, Unit.QUERY_TILE, kv_heads, even=False)
        )
        needed = attention.scratch_floats(head_dim, len(cache) * BLOCK_SIZE)
        self.scratch_floats = max(self.scratch_floats, needed)
        return Rows(target, heads * head_dim)

    def select(self, rows: Rows) -> Rows:
        target = self._arena.zeros((self._capacity, rows.width), np.float32)
        arguments = matrices.SelectArguments(rows.content, rows.width, target)
        self.stages.append(Stage(matrices.select, arguments, Unit.LOGIT_ROW))
        return Rows(target, rows.width, selected=True)

    def _compute_turns(self, rope: Rope) -> Array:
        head_dim = self._geometry.head_dim
        turns = self._arena.zeros((self._capacity, head_dim), np.float32)
        arguments = rotary.AngleArguments(
            frequencies=np.array(rope.frequencies, np.float32),
            magnitude=float(rope.magnitude),
            head_dim=head_dim,
            turns=turns,
            num_still=head_dim // 2 - len(rope.frequencies),
            has_short_frequencies=bool(rope.short_frequencies),
            short_frequencies=np.array(rope.short_frequencies, np.float32),
        )
        self.stages.append(Stage(rotary.compute_turns, arguments, Unit.TOKEN))
        return turns

    def _multiply(self, rows: Rows, matrix: Panels, gated: bool) -> Rows:
        if not rows.tiled:
            rows, operand = self._operand_for(rows)
            self.stages.append(Stage(operands.arrange, operand, rows.unit))
        target = self._buffer("gated_linear" if gated else "linear", matrix.outputs)
        num_panels, panel_bytes = matrix.content.shape
        arguments = matrices.LinearArguments(
            tiles=rows.content,
            scales=self._scales,
            selected=rows.selected,
            panels=matrix.content,
            num_panels=num_panels,
            panel_bytes=panel_bytes,
            bias=matrix.bias,
            gated=gated,
            inputs=matrix.inputs,
            outputs=matrix.outputs,
            target=target,
            gelu=self._geometry.activation == "gelu_tanh",
        )
        unit = Unit.LOGIT_BAND if rows.selected else Unit.TOKEN_BAND
        function = matrices.linear_stage(matrix.storage)
        self.stages.append(Stage(function, arguments, unit, num_panels))
        return Rows(target, matrix.outputs, rows.selected)

    def _operand_for(self, rows: Rows) -> tuple[Rows, operands.OperandArguments]:
        tiles = self._buffer("tiles", rows.width + -rows.width % SPAN)
        operand = operands.OperandArguments(
            rows.content, rows.width, tiles, self._int8, self._scales, rows.selected
        )
        return Rows(tiles, rows.width, rows.selected, tiled=True), operand

    def _buffer(self, kernel: str, width: int) -> Array:
        """All layers share a kernel's output, which keeps it in the processor's cache."""
        if (kernel, width) not in self._buffers:
            self._buffers[kernel, width] = self._arena.zeros((self._capacity, width), np.float32)
        return self._buffers[kernel, width]
