"""One layer's KV cache: [block, kv head, keys or values, BLOCK_SIZE * whole_spans(head_dim)].

Both parts are panels, ready for `multiply`:

    keys     [position // PANEL, dimension, position % PANEL]
    values   [dimension // PANEL, position, dimension % PANEL]

`given` is a stage's arguments, with `cache`, `item_bytes`, `num_kv_heads` and `head_dim`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tokenmill_worker.kernels.cpu.emit import I32, I64, write
from tokenmill_worker.kernels.cpu.jit import inline
from tokenmill_worker.kernels.cpu.layout import BLOCK_SIZE
from tokenmill_worker.kernels.cpu.memory import advance
from tokenmill_worker.kernels.cpu.processor import FORM
from tokenmill_worker.kernels.cpu.tiles import PANEL, multiply, whole_spans
from tokenmill_worker.kernels.cpu.vectors import LANES, load_some, splat, vector, where_less

KEYS, VALUES = 0, 1

_NARROW = "float16" if FORM.has_float16 else "float32"
_LARGEST_NARROW = float(np.finfo(_NARROW).max)


def cache_dtype(int8: bool) -> np.dtype[Any]:
    """float16 halves what decoding reads, and its error is small beside that of int8 weights."""
    return np.dtype(_NARROW if int8 else "float32")


@inline
def cached(given: Any, block: int, kv_head: int, part: int) -> Any:
    """Where a block has one head's keys or values."""
    index = (block * given.num_kv_heads + kv_head) * 2 + part
    return skip(given, given.cache, index * BLOCK_SIZE * whole_spans(given.head_dim))


@inline
def skip(given: Any, pointer: Any, items: int) -> Any:
    return advance(pointer, items * given.item_bytes)


@inline
def multiply_cached(
    given: Any, sums: Any, left: Any, panel: Any, ahead: Any, rows: int, depth: int, resume: bool
) -> None:
    if given.item_bytes == 4:
        multiply("float32", sums, left, panel, ahead, rows, depth, resume)
    else:
        multiply(_NARROW, sums, left, panel, ahead, rows, depth, resume)


@inline
def write_key(given: Any, keys: Any, slot: int, key: Any) -> None:
    column = slot // PANEL * PANEL * given.head_dim + slot % PANEL
    for at in range(0, given.head_dim, LANES):
        count = min(given.head_dim - at, LANES)
        target = skip(given, keys, column + at * PANEL)
        _write_lanes(given, target, PANEL, count, load_some(key, at, count, 0.0))


@inline
def write_value(given: Any, values: Any, slot: int, value: Any) -> None:
    for at in range(0, given.head_dim, LANES):
        target = skip(given, values, (at // PANEL * BLOCK_SIZE + slot) * PANEL + at % PANEL)
        _write_lanes(given, target, 1, LANES, load_some(value, at, given.head_dim - at, 0.0))


@inline
def _write_lanes(given: Any, target: Any, stride: int, count: int, value: Any) -> None:
    if given.item_bytes == 4:
        _scatter("float32", target, stride, count, value)
    else:
        high, low = splat(_LARGEST_NARROW), splat(-_LARGEST_NARROW)
        clamped = where_less(high, value, high, where_less(value, low, low, value))
        _scatter(_NARROW, target, stride, count, clamped)


@intrinsic(prefer_literal=True)
def _scatter(typing: Any, storage: Any, target: Any, stride: Any, count: Any, value: Any) -> Any:
    """Writes the first `count` lanes, `stride` items apart."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, target, stride, count, value = arguments
        if storage.literal_value == "float16":
            value = builder.fptrunc(value, ir.VectorType(ir.HalfType(), LANES))
        step = builder.mul(stride, I64(np.dtype(storage.literal_value).itemsize))
        for lane in range(LANES):
            with builder.if_then(builder.icmp_signed("<", I64(lane), count), likely=True):
                item = builder.extract_element(value, I32(lane))
                write(builder, item, target, builder.mul(step, I64(lane)))

    return types.void(storage, target, types.int64, types.int64, vector), generate
