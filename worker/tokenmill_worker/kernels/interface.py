"""What the decoder asks of a kernel set.

A set owns its representations, which the decoder only passes along: `Matrix` and `Vector` are
packed weights, `Cache` is one layer's keys and values, and `Rows` is one activation per token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias, TypeVar

import torch

from tokenmill_worker.kernels.batch import Batch

Matrix = TypeVar("Matrix")
Vector = TypeVar("Vector")
Cache = TypeVar("Cache")
Rows = TypeVar("Rows")
Matrix_contra = TypeVar("Matrix_contra", contravariant=True)
Vector_contra = TypeVar("Vector_contra", contravariant=True)
Cache_contra = TypeVar("Cache_contra", contravariant=True)

Activation: TypeAlias = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, slots=True)
class Rope:
    """How a layer turns its queries and keys. Pair i of a head is items i and i + head_dim / 2."""

    frequencies: tuple[float, ...] = ()
    """Radians per position, for the leading pairs. Any others stay as they are."""
    magnitude: float = 1.0
    """Multiplies the cosines and sines of those pairs."""
    short_frequencies: tuple[float, ...] = ()
    """If there are any, they are for the sequences that `Batch.is_short` marks."""


@dataclass(frozen=True, slots=True)
class Geometry:
    """What all layers of a model share."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    """With the next two fields, the first `Rope`, which is most models' only one."""
    rope_magnitude: float
    rope_short_frequencies: tuple[float, ...] = ()
    other_ropes: tuple[Rope, ...] = ()
    attention_gain: float = 1.0
    """Multiplies attention's scores, beside the usual 1 / sqrt(head_dim)."""
    activation: Activation = "silu"

    @property
    def ropes(self) -> tuple[Rope, ...]:
        first = Rope(self.rope_frequencies, self.rope_magnitude, self.rope_short_frequencies)
        return first, *self.other_ropes

    @property
    def has_short_frequencies(self) -> bool:
        return any(rope.short_frequencies for rope in self.ropes)


@dataclass(frozen=True, slots=True)
class Projection:
    """A linear layer as the checkpoint has it. It may map the file, so a set must copy it."""

    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None  # [outputs]


class Step(Protocol[Matrix_contra, Vector_contra, Cache_contra, Rows]):
    """The kernels, bound to one batch.

    A kernel may overwrite the `Rows` that it is given. What it returns holds until it is called
    again, except that the results of `select` hold for the whole step.
    """

    def embed(self, table: Matrix_contra, scale: float = 1.0) -> Rows:
        """The table's row for each of the batch's tokens, times `scale`."""
        ...

    def norm(self, update: Rows, weight: Vector_contra) -> Rows:
        """The RMS norm of a matrix's result, for `add_norm` to take as its update."""
        ...

    def add_norm(
        self, update: Rows, residual: Rows | None, weight: Vector_contra
    ) -> tuple[Rows, Rows]:
        """The RMS norm of `update + residual`, for the next matrix alone, and that sum."""
        ...

    def linear(self, rows: Rows, matrix: Matrix_contra) -> Rows: ...

    def gated_linear(self, rows: Rows, matrix: Matrix_contra) -> Rows:
        """`activation(gate(rows)) * up(rows)`, for a matrix from `pack_gated`."""
        ...

    def rotate_and_cache(
        self,
        qkv: Rows,
        cache: Cache_contra,
        norms: tuple[Vector_contra, Vector_contra] | None,
        rope: int = 0,
    ) -> Rows:
        """Applies the query and key `norms` and RoPE, caches keys and values, returns queries.

        `rope` is an index into `Geometry.ropes`.
        """
        ...

    def attend(self, queries: Rows, cache: Cache_contra, window: int | None) -> Rows:
        """Causal attention over the last `window` positions, a token's own included, or all."""
        ...

    def select(self, rows: Rows) -> Rows:
        """Keeps the batch's `logit_rows`."""
        ...


class Kernels(Protocol[Matrix, Vector, Cache, Rows]):
    """A kernel set, made for one `Geometry`."""

    @property
    def block_size(self) -> int: ...

    @property
    def cache_bytes_per_token(self) -> int:
        """In one layer."""
        ...

    def pack_matrix(self, projection: Projection) -> Matrix: ...

    def pack_gated(self, gate: Projection, up: Projection) -> Matrix: ...

    def pack_vector(self, weight: torch.Tensor) -> Vector:
        """A norm's weight. It stays in float32, so that a constant can be folded into it."""
        ...

    def new_cache(self, num_blocks: int) -> Cache: ...

    def bind(
        self, decoder: Callable[[Step[Matrix, Vector, Cache, Rows]], Rows]
    ) -> Callable[[Batch], torch.Tensor]:
        """Makes `Model.forward` out of a decoder that returns logits.

        The decoder makes the same calls for every batch, so a set may record and replay them.
        """
        ...
