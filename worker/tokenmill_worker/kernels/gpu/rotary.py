"""The query and key norms, RoPE and the cache write, in one program for each token."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill_worker.kernels.gpu.chaining import await_inputs, chain_options
from tokenmill_worker.kernels.gpu.sources import KernelSource, describe
from tokenmill_worker.kernels.interface import Geometry


class Rotary:
    def __init__(self, geometry: Geometry, is_chained: bool = False) -> None:
        self._geometry = geometry
        self._shape = {
            "HEADS": geometry.num_heads,
            "KV_HEADS": geometry.num_kv_heads,
            "HALF": geometry.head_dim // 2,
            "HEADS_BLOCK": triton.next_power_of_2(geometry.num_heads),
            "KV_BLOCK": triton.next_power_of_2(geometry.num_kv_heads),
            "HALF_BLOCK": triton.next_power_of_2(geometry.head_dim // 2),
            **chain_options(is_chained),
        }
        # One 16-byte load a thread for each half of the queries, where there are enough of them.
        half_row = self._shape["HEADS_BLOCK"] * self._shape["HALF_BLOCK"]
        self._shape["num_warps"] = min(max(half_row // 256, 4), 16)

    def __call__(
        self,
        qkv: Tensor,
        cache: Tensor,
        norms: tuple[Tensor, Tensor] | None,
        slots: Tensor,
        turns: tuple[Tensor, Tensor],
    ) -> Tensor:
        """`turns` are float32 cosines and sines, [tokens, head_dim / 2]. Returns the queries."""
        geometry = self._geometry
        queries = qkv.new_empty((len(qkv), geometry.num_heads, geometry.head_dim))
        gains = norms or turns  # never read without norms
        arguments = qkv, queries, *cache, *gains, slots, *turns, geometry.norm_epsilon
        rotate_tokens[(len(qkv),)](*arguments, **self._shape, NORMS=norms is not None)
        return queries

    def sources(self, pointer: str) -> list[KernelSource]:
        types = dict.fromkeys(rotate_tokens.arg_names, pointer)
        types |= dict.fromkeys(["query_gains", "key_gains", "cosines", "sines"], "*fp32")
        types |= {"slots": "*i32", "epsilon": "fp32"}
        return [describe(rotate_tokens, types, self._shape | {"NORMS": on}) for on in (False, True)]


@triton.jit
def rotate_tokens(
    qkv: tl.tensor,  # [tokens, HEADS + 2 * KV_HEADS, 2 * HALF]
    queries: tl.tensor,  # [tokens, HEADS, 2 * HALF]
    keys: tl.tensor,  # [slots, KV_HEADS, 2 * HALF]
    values: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    slots: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    NORMS: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    await_inputs(CHAINED)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    columns = tl.arange(0, HALF_BLOCK)[None, :]
    cos = tl.load(cosines + token * HALF + columns, columns < HALF, other=0.0)
    sin = tl.load(sines + token * HALF + columns, columns < HALF, other=0.0)
    row = qkv + token * ((HEADS + 2 * KV_HEADS) * 2 * HALF)

    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    places, live = heads * (2 * HALF) + columns, (heads < HEADS) & (columns < HALF)
    target = queries + token * (HEADS * 2 * HALF) + places
    _rotate(row + places, target, live, query_gains, columns, cos, sin, epsilon, HALF, NORMS)

    # Padding has a negative slot, and so writes nothing.
    heads = tl.arange(0, KV_BLOCK)[:, None]
    places, live = heads * (2 * HALF) + columns, (heads < KV_HEADS) & (columns < HALF) & (slot >= 0)
    source, cached = row + HEADS * 2 * HALF + places, slot * (KV_HEADS * 2 * HALF) + places
    _rotate(source, keys + cached, live, key_gains, columns, cos, sin, epsilon, HALF, NORMS)
    source += KV_HEADS * 2 * HALF
    low, high = tl.load(source, live), tl.load(source + HALF, live)
    tl.store(values + cached, low, live)
    tl.store(values + cached + HALF, high, live)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    live: tl.tensor,
    gains: tl.tensor,
    columns: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    epsilon: tl.tensor,
    HALF: tl.constexpr,
    NORMS: tl.constexpr,
) -> None:
    """`source` and `target` point to the first half of each head."""
    low = tl.load(source, live, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, live, other=0.0).to(tl.float32)
    if NORMS:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= scale * tl.load(gains + columns, columns < HALF, other=0.0).to(tl.float32)
        high *= scale * tl.load(gains + HALF + columns, columns < HALF, other=0.0).to(tl.float32)
    tl.store(target, low * cos - high * sin, live)
    tl.store(target + HALF, high * cos + low * sin, live)
