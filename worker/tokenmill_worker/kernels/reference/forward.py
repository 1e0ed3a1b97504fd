"""The forward pass in plain torch: float32 on a CPU and bfloat16 on CUDA."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.kernels.interface import Activation, Geometry, Projection, Step
from tokenmill_worker.kernels.quantization import round_to_int8
from tokenmill_worker.kernels.reference import attention
from tokenmill_worker.kernels.reference.rotary import RopeTable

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
        self.rope_tables = [RopeTable(rope, geometry.head_dim, device) for rope in geometry.ropes]
        self.frequencies = self.rope_tables[0].frequencies  # a released name
        self._int8 = int8

    @property
    def cache_bytes_per_token(self) -> int:
        return 2 * self.geometry.num_kv_heads * self.geometry.head_dim * self.dtype.itemsize

    def pack_matrix(self, projection: Projection) -> Projection:
        weight = round_to_int8(projection.weight) if self._int8 else projection.weight
        bias = None if projection.bias is None else self._copy(projection.bias)
        return Projection(self._copy(weight), bias)

    def pack_gated(self, gate: Projection, up: Projection) -> Projection:
        bias = None if gate.bias is None or up.bias is None else torch.cat([gate.bias, up.bias])
        return self.pack_matrix(Projection(torch.cat([gate.weight, up.weight]), bias))

    def pack_vector(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, torch.float32, copy=True)

    def new_cache(self, num_blocks: int) -> Tensor:
        """[keys or values, slot, kv head, head_dim]"""
        heads = self.geometry.num_kv_heads, self.geometry.head_dim
        slots = num_blocks * self.block_size
        return torch.empty((2, slots, *heads), device=self.device, dtype=self.dtype)

    def bind(self, decoder: TorchDecoder) -> Callable[[Batch], Tensor]:
        return lambda batch: decoder(TorchStep(self, batch)).float()

    def _copy(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, self.dtype, copy=True)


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
        positions, is_short = torch.tensor(batch.positions, device=device), None
        if batch.is_short is not None:
            marks = batch.is_short.repeat(np.diff(batch.query_starts))
            is_short = torch.tensor(marks, device=device)
        self._turns = [
            [part[:, None].to(kernels.dtype) for part in table.turns(positions, is_short)]
            for table in kernels.rope_tables
        ]

    def embed(self, table: Projection, scale: float = 1.0) -> Tensor:
        return table.weight[self._token_ids] * scale

    def norm(self, update: Tensor, weight: Tensor) -> Tensor:
        return _norm(update, weight, self._geometry.norm_epsilon)

    def add_norm(
        self, update: Tensor, residual: Tensor | None, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        return add_norm(update, residual, weight, self._geometry.norm_epsilon)

    def linear(self, rows: Tensor, matrix: Projection) -> Tensor:
        return linear(rows, matrix.weight, matrix.bias)

    def gated_linear(self, rows: Tensor, matrix: Projection) -> Tensor:
        return silu_multiply(self.linear(rows, matrix), self._geometry.activation)

    def rotate_and_cache(
        self, qkv: Tensor, cache: Tensor, norms: tuple[Tensor, Tensor] | None, rope: int = 0
    ) -> Tensor:
        geometry = self._geometry
        heads = [geometry.num_heads, geometry.num_kv_heads, geometry.num_kv_heads]
        queries, keys, values = qkv.unflatten(1, (-1, geometry.head_dim)).split(heads, dim=1)
        if norms is not None:
            queries, keys = self.norm(queries, norms[0]), self.norm(keys, norms[1])
        cache[0, self._slots] = self._rotate(keys, rope)
        cache[1, self._slots] = values
        return self._rotate(queries, rope)

    def attend(self, queries: Tensor, cache: Tensor, window: int | None) -> Tensor:
        if window not in self._buckets:
            self._buckets[window] = attention.make_buckets(
                self._batch, self._block_size, window, self._device
            )
        gain = self._geometry.attention_gain
        return attention.attend(queries, cache, self._buckets[window], gain).flatten(1)

    def select(self, rows: Tensor) -> Tensor:
        return rows[self._logit_rows]

    def _rotate(self, heads: Tensor, rope: int) -> Tensor:
        low, high = heads.chunk(2, dim=-1)
        cos, sin = self._turns[rope]
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def add_norm(
    update: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    total = update if residual is None else update + residual
    return _norm(total, weight, epsilon), total


def silu_multiply(gate_up: Tensor, activation: Activation = "silu") -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return (silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")) * up


def _norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = rows.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)
    return (wide * scale * weight).to(rows.dtype)
