"""Stages for RoPE and the write to the KV cache.

A layer's cache is [block, kv head, keys or values, BLOCK_SIZE * whole_spans(head_dim)]. Both
parts are float32 panels, ready for `multiply`:

    keys     [position // PANEL, dimension, position % PANEL]
    values   [dimension // PANEL, position, dimension % PANEL]
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tokenmill_worker.kernels.cpu.jit import inline
from tokenmill_worker.kernels.cpu.layout import BLOCK_SIZE
from tokenmill_worker.kernels.cpu.memory import Floats, advance
from tokenmill_worker.kernels.cpu.operands import rms_norm
from tokenmill_worker.kernels.cpu.tiles import PANEL, whole_spans
from tokenmill_worker.kernels.cpu.vectors import LANES, load_some, store, store_some

KEYS, VALUES = 0, 1


class AngleArguments(NamedTuple):
    frequencies: Floats  # [head_dim / 2]
    magnitude: float
    head_dim: int
    turns: Floats  # [tokens, cosines or sines, head_dim / 2]


class RotateArguments(NamedTuple):
    qkv: Floats  # [tokens, num_heads + 2 * num_kv_heads, head_dim], changed in place
    turns: Floats
    cache: Floats
    num_heads: int
    num_kv_heads: int
    head_dim: int
    has_norms: bool
    query_norm: Floats  # [head_dim]
    key_norm: Floats  # [head_dim]
    epsilon: float


def compute_turns(arguments: Any, layout: Any, scratch: Any, first: int, last: int) -> None:
    """An item is a token. Once a step is cheap, where a table would grow with the context."""
    given = arguments[0]
    half = given.head_dim // 2
    for token in range(first, last):
        turns = advance(given.turns, token * given.head_dim)
        for at in range(half):
            angle = np.float32(layout[0].positions[token]) * given.frequencies[at]
            turns[at] = math.cos(angle) * given.magnitude
            turns[half + at] = math.sin(angle) * given.magnitude


def rotate_and_cache(arguments: Any, layout: Any, scratch: Any, first: int, last: int) -> None:
    """An item is a token."""
    given, batch = arguments[0], layout[0]
    heads, kv_heads, head_dim = given.num_heads, given.num_kv_heads, given.head_dim
    for token in range(first, last):
        row = advance(given.qkv, token * (heads + 2 * kv_heads) * head_dim)
        for index in range(heads + kv_heads):
            head = advance(row, index * head_dim)
            if given.has_norms:
                weight = given.query_norm if index < heads else given.key_norm
                rms_norm(head, head, weight, head_dim, given.epsilon)
            _rotate(head, advance(given.turns, token * head_dim), head_dim // 2)
        column, slot = divmod(batch.positions[token], BLOCK_SIZE)
        block = batch.block_tables[batch.owners[token] * batch.table_width + column]
        for index in range(kv_heads):
            key = advance(row, (heads + index) * head_dim)
            value = advance(key, kv_heads * head_dim)
            _write_key(cached(given, block, index, KEYS), slot, key, head_dim)
            _write_value(cached(given, block, index, VALUES), slot, value, head_dim)


@inline
def cached(given: Any, block: int, kv_head: int, part: int) -> Any:
    """Where a block has one head's keys or values."""
    index = (block * given.num_kv_heads + kv_head) * 2 + part
    return advance(given.cache, index * BLOCK_SIZE * whole_spans(given.head_dim))


@inline
def _rotate(head: Any, turns: Any, half: int) -> None:
    for at in range(0, half, LANES):
        count = half - at
        cos, sin = load_some(turns, at, count, 0.0), load_some(turns, half + at, count, 0.0)
        low, high = load_some(head, at, count, 0.0), load_some(head, half + at, count, 0.0)
        store_some(head, at, count, low * cos - high * sin)
        store_some(head, half + at, count, high * cos + low * sin)


@inline
def _write_key(keys: Any, slot: int, key: Any, head_dim: int) -> None:
    column = advance(keys, slot // PANEL * PANEL * head_dim + slot % PANEL)
    for at in range(head_dim):
        column[at * PANEL] = key[at]


@inline
def _write_value(values: Any, slot: int, value: Any, head_dim: int) -> None:
    for at in range(0, head_dim, LANES):
        index = (at // PANEL * BLOCK_SIZE + slot) * PANEL + at % PANEL
        store(values, index, load_some(value, at, head_dim - at, 0.0))
