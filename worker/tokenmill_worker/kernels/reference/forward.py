"""The forward pass in plain torch: float32 on a CPU and bfloat16 on CUDA."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.kernels.interface import Geometry, Projection, Step
from tokenmill_worker.kernels.quantization import round_to_int8
from tokenmill_worker.kernels.reference import attention

TorchDecoder: TypeAlias = Callable[[Step[Projection, Tensor, Tensor, Tensor]], Tensor]


class TorchKernels:
    block_size = 16

    def __init__(
        self, geometry: Geometry, device: torch.device, dtype: torch.dtype, *, int8: bool = False
    ) -> None:
        """With `int8` the weights take the quantised values, but no less memory."""
        self.geometry = geometry
        self.device = device
        self.dtype = dtype
        self.frequencies = torch.tensor(geometry.rope_frequencies, device=device)
        self._int8 = int8

    @property
    def cache_bytes_per_token(self) -> int:
        return 2 * self.geometry.num_kv_heads * self.geometry.head_dim * self.dtype.itemsize

    def pack_matrix(self, projection: Projection) -> Projection:
        weight = round_to_int8(projection.weight) if self._int8 else projection.weight
        bias = None if projection.bias is None else self.pack_vector(projection.bias)
        return Projection(weight.to(self.device, self.dtype, copy=True), bias)

    def pack_gated(self, gate: Projection, up: Projection) -> Projection:
        bias = None if gate.bias is None or up.bias is None else torch.cat([gate.bias, up.bias])
        return self.pack_matrix(Projection(torch.cat([gate.weight, up.weight]), bias))

    def pack_vector(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype, copy=True)

    def new_cache(self, num_blocks: int) -> Tensor:
        """[keys or values, slot, kv head, head_dim]"""
        heads = self.geometry.num_kv_heads, self.geometry.head_dim
        slots = num_blocks * self.block_size
        return torch.empty((2, slots, *heads), device=self.device, dtype=self.dtype)

    def bind(self, decoder: TorchDecoder) -> Callable[[Batch], Tensor]:
        return lambda batch: decoder(TorchStep(self, batch)).float()


class TorchStep:
    def __init__(self, kernels: TorchKernels, batch: Batch) -> None:
        self._geometry = kernels.geometry
        self._device = device = kernels.device
        self._block_size = kernels.block_size
        self._batch = batch
        self._token_ids = torch.tensor(batch.token_ids, device=device)
        self._logit_rows = torch.tensor(batch.logit_rows, device=device)
        self._slots = attention.cache_slots(batch, kernels.block_size).to(device)
        self._buckets: dict[int | None, list[attention.Bucket]] = {}
        angles = torch.tensor(batch.positions, device=device)[:, None, None] * kernels.frequencies
        self._cos = (angles.cos() * self._geometry.rope_magnitude).to(kernels.dtype)
        self._sin = (angles.sin() * self._geometry.rope_magnitude).to(kernels.dtype)

    def embed(self, table: Projection) -> Tensor:
        return table.weight[self._token_ids]

    def add_norm(
        self, update: Tensor, residual: Tensor | None, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        return add_norm(update, residual, weight, self._geometry.norm_epsilon)

    def linear(self, rows: Tensor, matrix: Projection) -> Tensor:
        return linear(rows, matrix.weight, matrix.bias)

    def gated_linear(self, rows: Tensor, matrix: Projection) -> Tensor:
        return silu_multiply(self.linear(rows, matrix))

    def rotate_and_cache(
        self, qkv: Tensor, cache: Tensor, norms: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        geometry = self._geometry
        heads = [geometry.num_heads, geometry.num_kv_heads, geometry.num_kv_heads]
        queries, keys, values = qkv.unflatten(1, (-1, geometry.head_dim)).split(heads, dim=1)
        if norms is not None:
            queries, keys = self._norm(queries, norms[0]), self._norm(keys, norms[1])
        cache[0, self._slots] = self._rotate(keys)
        cache[1, self._slots] = values
        return self._rotate(queries)

    def attend(self, queries: Tensor, cache: Tensor, window: int | None) -> Tensor:
        if window not in self._buckets:
            self._buckets[window] = attention.make_buckets(
                self._batch, self._block_size, window, self._device
            )
        return attention.attend(queries, cache, self._buckets[window]).flatten(1)

    def select(self, rows: Tensor) -> Tensor:
        return rows[self._logit_rows]

    def _norm(self, rows: Tensor, weight: Tensor) -> Tensor:
        return _norm(rows, weight, self._geometry.norm_epsilon)

    def _rotate(self, heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, dim=-1)
        cos, sin = self._cos, self._sin
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def add_norm(
    update: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    total = update if residual is None else update + residual
    return _norm(total, weight, epsilon), total


def silu_multiply(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return silu(gate) * up


def _norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = rows.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (wide * scale).to(rows.dtype) * weight
