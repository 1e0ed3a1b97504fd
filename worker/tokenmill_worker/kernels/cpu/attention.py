"""Paged attention, the same for prefill and decode.

The queries of a sequence that share a KV head are numbered token by token and cut into tiles, so
each key and value that is read serves up to `TILE_ROWS` of them. A tile keeps all its scores and
takes a plain softmax. An online softmax would round differently wherever the tile's edges fall.
"""

import math
from typing import Any, NamedTuple

from tokenmill_worker.kernels.cpu.cache import KEYS, VALUES, cached, multiply_cached, skip
from tokenmill_worker.kernels.cpu.jit import inline
from tokenmill_worker.kernels.cpu.layout import BLOCK_SIZE
from tokenmill_worker.kernels.cpu.memory import Bytes, Floats, Integers, advance
from tokenmill_worker.kernels.cpu.tiles import PANEL, TILE_ROWS, place, whole_spans
from tokenmill_worker.kernels.cpu.vectors import (
    LANES,
    exp,
    lane_numbers,
    largest,
    load,
    load_some,
    maximum,
    splat,
    store,
    store_some,
    total,
    where_less,
)


class AttentionArguments(NamedTuple):
    qkv: Floats  # [tokens, num_heads + 2 * num_kv_heads, head_dim]
    cache: Bytes
    item_bytes: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int
    target: Floats  # [tokens, num_heads, head_dim]
    gain: float = 1.0


class Tile(NamedTuple):
    table: Integers  # the sequence's blocks
    kv_head: int
    group: int  # query heads for each KV head
    first_query: int  # among the sequence's queries for this KV head
    rows: int
    first_token: int  # of the sequence, in the batch
    first_position: int  # of that token
    window: int


def scratch_floats(head_dim: int, longest: int) -> int:
    """Room for a tile's queries and then its outputs, its softmax sums, and its scores."""
    return TILE_ROWS * (head_dim + longest + 3 * BLOCK_SIZE)


def attend(arguments: Any, layout: Any, scratch: Any, first: int, last: int) -> None:
    """An item is a tile."""
    given = arguments[0]
    heads = scratch
    sums = advance(heads, TILE_ROWS * whole_spans(given.head_dim))
    scores = advance(sums, BLOCK_SIZE)
    for item in range(first, last):
        tile = _find_tile(given, layout[0], item)
        blocks = _visible(tile, 0)[0] // BLOCK_SIZE, _last_block(tile) + 1
        _read_queries(given, tile, heads)
        _score(given, tile, blocks, heads, scores)
        for row in range(tile.rows):
            start, end = _visible(tile, row)
            sums[row] = _exponentiate(scores, row, start, end)
        _mix_values(given, tile, blocks, scores, heads)
        _write_outputs(given, tile, heads, sums)


@inline
def _find_tile(given: Any, batch: Any, item: int) -> Any:
    """Tiles go by sequence and then by KV head, so that neighbours read the same blocks."""
    sequence = 0
    while batch.tile_starts[sequence + 1] * given.num_kv_heads <= item:
        sequence += 1
    tiles = batch.tile_starts[sequence + 1] - batch.tile_starts[sequence]
    kv_head, index = divmod(item - batch.tile_starts[sequence] * given.num_kv_heads, tiles)
    group = given.num_heads // given.num_kv_heads
    token, end = batch.query_starts[sequence], batch.query_starts[sequence + 1]
    rows = min((end - token) * group - index * TILE_ROWS, TILE_ROWS)
    table = advance(batch.block_tables, sequence * batch.table_width)
    position = batch.positions[token]
    return Tile(table, kv_head, group, index * TILE_ROWS, rows, token, position, given.window)


@inline
def _visible(tile: Any, row: int) -> tuple[int, int]:
    """The range of positions that a row attends to."""
    end = tile.first_position + (tile.first_query + row) // tile.group + 1
    return max(end - tile.window, 0), end


@inline
def _visible_slots(tile: Any, row: int, block: int) -> tuple[int, int]:
    start, end = _visible(tile, row)
    return max(start - block * BLOCK_SIZE, 0), min(end - block * BLOCK_SIZE, BLOCK_SIZE)


@inline
def _last_block(tile: Any) -> int:
    return (_visible(tile, tile.rows - 1)[1] - 1) // BLOCK_SIZE


@inline
def _head(given: Any, tile: Any, row: int, rows: Any, heads_per_token: int) -> Any:
    """A tile row's head in an array [tokens, heads_per_token, head_dim]."""
    token, member = divmod(tile.first_query + row, tile.group)
    head = (tile.first_token + token) * heads_per_token + tile.kv_head * tile.group + member
    return advance(rows, head * given.head_dim)


@inline
def _read_queries(given: Any, tile: Any, queries: Any) -> None:
    scale = splat(given.gain / math.sqrt(given.head_dim))
    for row in range(tile.rows):
        query = _head(given, tile, row, given.qkv, given.num_heads + 2 * given.num_kv_heads)
        for at in range(0, given.head_dim, LANES):
            store(queries, place(row, at), load_some(query, at, given.head_dim - at, 0.0) * scale)


@inline
def _score(given: Any, tile: Any, blocks: tuple[int, int], queries: Any, scores: Any) -> None:
    """Scores whole blocks. What a stale slot yields stays in its own lane, to be overwritten."""
    first, end = blocks
    for block in range(first, end):
        keys = cached(given, tile.table[block], tile.kv_head, KEYS)
        if block + 1 < end:
            following = cached(given, tile.table[block + 1], tile.kv_head, KEYS)
        else:
            following = cached(given, tile.table[first], tile.kv_head, VALUES)
        for slot in range(0, BLOCK_SIZE, PANEL):
            target = advance(scores, place(0, block * BLOCK_SIZE + slot))
            at = slot * given.head_dim
            panel, ahead = skip(given, keys, at), skip(given, following, at)
            multiply_cached(given, target, queries, panel, ahead, tile.rows, given.head_dim, False)


@inline
def _exponentiate(scores: Any, row: int, start: int, end: int) -> float:
    """Turns a row's scores into softmax numerators, and returns their sum.

    A position's lane follows from the position alone, which fixes the order of the sum.
    """
    first, last, hidden = start & -LANES, (end - 1) & -LANES, splat(-math.inf)
    edge = load(scores, place(row, first))
    store(scores, place(row, first), where_less(lane_numbers(), splat(start - first), hidden, edge))
    edge = load(scores, place(row, last))
    store(scores, place(row, last), where_less(lane_numbers(), splat(end - last), edge, hidden))
    peaks = hidden
    for at in range(first, end, LANES):
        peaks = maximum(peaks, load(scores, place(row, at)))
    peak, sums = splat(largest(peaks)), splat(0.0)
    for at in range(first, end, LANES):
        weights = exp(load(scores, place(row, at)) - peak)
        store(scores, place(row, at), weights)
        sums += weights
    return total(sums)


@inline
def _mix_values(given: Any, tile: Any, blocks: tuple[int, int], scores: Any, mixed: Any) -> None:
    """Each row reads just the values that it may see: zero times a stale NaN would be NaN."""
    for at in range(0, whole_spans(given.head_dim), LANES):
        for row in range(tile.rows):
            store(mixed, place(row, at), splat(0.0))
    for block in range(blocks[0], blocks[1]):
        values = cached(given, tile.table[block], tile.kv_head, VALUES)
        following = cached(given, tile.table[min(block + 1, blocks[1] - 1)], tile.kv_head, VALUES)
        row = 0
        while row < tile.rows:
            start, end = _visible_slots(tile, row, block)
            rows = tile.rows - row
            if _visible_slots(tile, tile.rows - 1, block) != (start, end):
                rows = tile.group - (tile.first_query + row) % tile.group  # this token's only
            if start < end:
                weights = advance(scores, place(row, block * BLOCK_SIZE + start))
                for at in range(0, given.head_dim, PANEL):
                    index = at * BLOCK_SIZE + start * PANEL
                    panel, ahead = skip(given, values, index), skip(given, following, index)
                    target = advance(mixed, place(row, at))
                    multiply_cached(given, target, weights, panel, ahead, rows, end - start, True)
            row += rows


@inline
def _write_outputs(given: Any, tile: Any, mixed: Any, sums: Any) -> None:
    for row in range(tile.rows):
        target, scale = _head(given, tile, row, given.target, given.num_heads), splat(1 / sums[row])
        for at in range(0, given.head_dim, LANES):
            store_some(target, at, given.head_dim - at, load(mixed, place(row, at)) * scale)
