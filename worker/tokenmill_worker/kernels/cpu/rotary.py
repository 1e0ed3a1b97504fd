"""Stages for RoPE and the write to the KV cache."""

import math
from typing import Any, NamedTuple

import numpy as np

from tokenmill_worker.kernels.cpu.cache import KEYS, VALUES, cached, write_key, write_value
from tokenmill_worker.kernels.cpu.jit import inline
from tokenmill_worker.kernels.cpu.layout import BLOCK_SIZE
from tokenmill_worker.kernels.cpu.memory import Bytes, Floats, advance
from tokenmill_worker.kernels.cpu.operands import rms_norm
from tokenmill_worker.kernels.cpu.vectors import LANES, load_some, store_some


class AngleArguments(NamedTuple):
    frequencies: Floats  # [head_dim / 2 - num_still]
    magnitude: float
    head_dim: int
    turns: Floats  # [tokens, cosines or sines, head_dim / 2]
    num_still: int = 0  # the last pairs, which do not turn
    has_short_frequencies: bool = False
    short_frequencies: Floats = 0


class RotateArguments(NamedTuple):
    qkv: Floats  # [tokens, num_heads + 2 * num_kv_heads, head_dim], changed in place
    turns: Floats
    cache: Bytes
    item_bytes: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    has_norms: bool
    query_norm: Floats  # [head_dim]
    key_norm: Floats  # [head_dim]
    epsilon: float


def compute_turns(arguments: Any, layout: Any, scratch: Any, first: int, last: int) -> None:
    """An item is a token. Once a step is cheap, where a table would grow with the context."""
    given, batch = arguments[0], layout[0]
    half = given.head_dim // 2
    for token in range(first, last):
        turns = advance(given.turns, token * given.head_dim)
        is_short = given.has_short_frequencies and batch.is_short[batch.owners[token]]
        frequencies = given.short_frequencies if is_short else given.frequencies
        for at in range(half - given.num_still, half):
            turns[at], turns[half + at] = 1.0, 0.0
        for at in range(half - given.num_still):
            angle = np.float32(batch.positions[token]) * frequencies[at]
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
            write_key(given, cached(given, block, index, KEYS), slot, key)
            write_value(given, cached(given, block, index, VALUES), slot, value)


@inline
def _rotate(head: Any, turns: Any, half: int) -> None:
    for at in range(0, half, LANES):
        count = half - at
        cos, sin = load_some(turns, at, count, 0.0), load_some(turns, half + at, count, 0.0)
        low, high = load_some(head, at, count, 0.0), load_some(head, half + at, count, 0.0)
        store_some(head, at, count, low * cos - high * sin)
        store_some(head, half + at, count, high * cos + low * sin)
