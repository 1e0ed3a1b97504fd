"""Paged attention with an online softmax, for prefill and decode alike.

A program takes one tile and one key-value head. Its rows are the tile's tokens times the query
heads that share that head, so keys and values are read once for the whole group. A tile that has
many keys is shared among programs, as `splits` plans, and a second kernel merges their results.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor, float32

from tokenmill_worker.kernels.gpu.chaining import await_inputs, chain_options
from tokenmill_worker.kernels.gpu.inputs import TILE_WORDS, Inputs, tile_rows
from tokenmill_worker.kernels.gpu.sources import KernelSource, describe
from tokenmill_worker.kernels.gpu.splits import Splits, keys_of, split_source, split_tiles
from tokenmill_worker.kernels.interface import Geometry

MOST_SHARED_BYTES = 228 * 1024
"""Of a processor, on the cards that have most."""
# The programs whose registers fit on a processor at a time.
_SHORT_PER_PROCESSOR, _LONG_PER_PROCESSOR, _MERGERS_PER_PROCESSOR = 3, 2, 8
_MERGED_AT_ONCE = 32
# Triton divides the stages between the load of a block's number and the loads that need it. Five
# is the fewest that give keys and values two buffers each.
_STAGES = 5
_NO_WINDOW = 2**30
_TILE_WORDS = tl.constexpr(TILE_WORDS)
# Finite, so that a row which has seen no key yet never computes infinity minus infinity.
_LOWEST_SCORE = tl.constexpr(-1e30)
_LOG2_E = tl.constexpr(1.4426950408889634)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True, slots=True)
class _Kind:
    """How the short tiles are launched, or the long ones."""

    shape: dict[str, int]
    loop: dict[str, Any]
    num_shares: int
    least_share: int


class Attention:
    def __init__(
        self,
        geometry: Geometry,
        block_size: int,
        num_processors: int,
        is_chained: bool = False,
        shared_bytes: int = MOST_SHARED_BYTES,
    ) -> None:
        self._kv_heads = heads = geometry.num_kv_heads
        self._num_mergers = _MERGERS_PER_PROCESSOR * num_processors
        width = max(triton.next_power_of_2(geometry.head_dim), 16)
        shape = {"GROUP": geometry.num_heads // heads, "KV_HEADS": heads}
        shape |= {"HEAD_DIM": geometry.head_dim, "WIDTH": width} | chain_options(is_chained)
        # Two turns' keys and values then fit the 99 KiB of shared memory of the smallest cards.
        keys = 64 if width <= 128 else 16
        long_keys = min(keys, 4096 // width)  # with more, a long tile's registers spill
        loop = {"BLOCK_SIZE": block_size, "GAIN": geometry.attention_gain, "num_stages": _STAGES}
        short, long = tile_rows(geometry)
        # Shares are equal, so more of them than can run at once would leave a last wave half empty.
        # A short tile holds two turns of 16-bit keys and values, and 8 KiB beside them.
        fitting = min(max(shared_bytes // (8 * keys * width + 8192), 1), _SHORT_PER_PROCESSOR)
        short_shares, long_shares = (
            max(each * num_processors // heads, 1) for each in (fitting, _LONG_PER_PROCESSOR)
        )
        # A long tile has more results to merge, so a split of it must save more.
        self._kinds = (
            _Kind(shape | {"ROWS": short}, loop | {"KEYS": keys}, short_shares, keys),
            _Kind(shape | {"ROWS": long}, loop | {"KEYS": long_keys}, long_shares, 4 * keys),
        )

    def plan(self, inputs: Inputs, window: int | None) -> list[Splits | None]:
        """For each kind of tile. It holds for every layer of the step that has this window."""
        return [
            split_tiles(tiles, _reach(window), kind.num_shares, kind.least_share)
            if len(tiles)
            else None
            for tiles, kind in zip(_tiles(inputs), self._kinds, strict=True)
        ]

    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        inputs: Inputs,
        window: int | None,
        plan: list[Splits | None] | None = None,
    ) -> Tensor:
        """Queries are [tokens, heads, head_dim], and the cache is as the twin has it."""
        queries, heads = queries.contiguous(), self._kv_heads
        attended = queries.new_empty(queries.shape)
        plan = plan or self.plan(inputs, window)
        for tiles, kind, splits in zip(_tiles(inputs), self._kinds, plan, strict=True):
            if splits is None:
                continue
            num_tiles, rows = len(splits.spans), kind.shape["ROWS"]
            num_rows = splits.most_split_parts * heads * rows
            partials = queries.new_empty((num_rows, kind.shape["WIDTH"]), dtype=float32)
            outputs = tiles, attended, partials, queries.new_empty(num_rows, dtype=float32)
            given = *outputs, queries, *cache, inputs.tables, _reach(window)
            attend_tiles[(len(splits.owners) * heads,)](
                *given, owners=splits.owners, spans=splits.spans, **kind.shape, **kind.loop
            )
            mergers = min(max(self._num_mergers // (num_tiles * heads), 1), rows)
            merge_splits[num_tiles, heads, mergers](
                *outputs, 0, spans=splits.spans, **kind.shape, SPLITS=_MERGED_AT_ONCE
            )
        return attended.flatten(1)

    def sources(self, pointer: str) -> list[KernelSource]:
        types = dict.fromkeys(["attended", "queries", "keys", "values"], pointer)
        types |= dict.fromkeys(["tiles", "tables", "owners", "spans"], "*i32")
        types |= {"partials": "*fp32", "log_sums": "*fp32", "window": "i32", "num_splits": "i32"}
        sources = [split_source()]
        for kind in self._kinds:
            sources.append(describe(attend_tiles, types, kind.shape | kind.loop))
            sources.append(describe(merge_splits, types, kind.shape | {"SPLITS": _MERGED_AT_ONCE}))
        return sources


def _tiles(inputs: Inputs) -> tuple[Tensor, Tensor]:
    return inputs.short_tiles, inputs.long_tiles


def _reach(window: int | None) -> int:
    return min(window or _NO_WINDOW, _NO_WINDOW)


@triton.jit(do_not_specialize=["window"])
def attend_tiles(
    tiles: tl.tensor,
    attended: tl.tensor,  # [tokens, heads, HEAD_DIM]
    partials: tl.tensor,  # [parts, KV_HEADS, ROWS, WIDTH]
    log_sums: tl.tensor,  # [parts, KV_HEADS, ROWS]
    queries: tl.tensor,  # [tokens, heads, HEAD_DIM]
    keys: tl.tensor,  # [slots, KV_HEADS, HEAD_DIM]
    values: tl.tensor,
    tables: tl.tensor,
    window: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    owners: tl.tensor = None,
    spans: tl.tensor = None,
    CHAINED: tl.constexpr = False,
    GAIN: tl.constexpr = 1.0,
) -> None:
    """Without a plan, the grid is [tiles, KV_HEADS, splits] and all tiles are split alike."""
    await_inputs(CHAINED)
    if owners is None:
        index, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
        num_splits = tl.num_programs(2)
        part = index * num_splits + split
    else:
        part, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
        index = tl.load(owners + part)
        if index < 0:
            return
        split, num_splits = part - tl.load(spans + 2 * index), tl.load(spans + 2 * index + 1)
    tile = tiles + index * _TILE_WORDS
    count, first_position, table = tl.load(tile + 1), tl.load(tile + 2), tables + tl.load(tile + 3)
    rows, columns = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    in_head = (columns < HEAD_DIM)[None, :]
    live = (rows < count * GROUP)[:, None]
    heads = _head_of(tl.load(tile), kv_head, rows, GROUP, KV_HEADS)
    places = heads[:, None] * HEAD_DIM + columns[None, :]
    query = tl.load(queries + places, live & in_head, other=0.0)
    positions = (first_position + rows // GROUP)[:, None]

    begin, end = keys_of(first_position, count, window)
    # Turns start at multiples of KEYS, so a key's place in its block is the same in each.
    num_turns = tl.cdiv(end, KEYS) - begin // KEYS
    first_turn = begin // KEYS + split * num_turns // num_splits
    last_turn = begin // KEYS + (split + 1) * num_turns // num_splits

    best = tl.full([ROWS], _LOWEST_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    for turn in range(first_turn, last_turn):
        seen = turn * KEYS + tl.arange(0, KEYS)
        # Slots past the end are never loaded: a weight of zero would not hide a stale NaN.
        written = seen < end
        unsigned = seen.to(tl.uint32)  # which divides by a shift
        blocks = tl.load(table + unsigned // BLOCK_SIZE, written, other=0).to(tl.uint32)
        slots = (blocks * BLOCK_SIZE + unsigned % BLOCK_SIZE).to(tl.int64)[:, None]
        cached = slots * (KV_HEADS * HEAD_DIM) + (kv_head * HEAD_DIM + columns)[None, :]
        key = tl.load(keys + cached, written[:, None] & in_head, other=0.0)
        value = tl.load(values + cached, written[:, None] & in_head, other=0.0)
        scores = _dot(query, tl.trans(key)) * (_LOG2_E * GAIN * HEAD_DIM**-0.5)
        # Only the first turns and the last have keys that some row must not see.
        if ((turn + 1) * KEYS > first_position) | (turn * KEYS < end - window):
            visible = (seen[None, :] <= positions) & (seen[None, :] > positions - window)
            scores = tl.where(visible & written[None, :], scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + _dot(weights.to(value.dtype), value)
        best = new_best

    total = tl.where(total == 0, 1.0, total)
    mixed /= total[:, None]
    if num_splits == 1:
        tl.store(attended + places, mixed, live & in_head)
    else:
        parts = (part * KV_HEADS + kv_head) * ROWS + rows
        tl.store(partials + parts[:, None] * WIDTH + columns[None, :], mixed, live)
        tl.store(log_sums + parts, best + tl.log2(total))


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits(
    tiles: tl.tensor,
    attended: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    num_splits: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    spans: tl.tensor = None,
    CHAINED: tl.constexpr = False,
) -> None:
    """The grid is [tiles, KV_HEADS, any number]. `num_splits` counts only without a plan."""
    await_inputs(CHAINED)
    index, kv_head = tl.program_id(0), tl.program_id(1)
    first = index * num_splits
    if spans is not None:
        first, num_splits = tl.load(spans + 2 * index), tl.load(spans + 2 * index + 1)
    tile, columns = tiles + index * _TILE_WORDS, tl.arange(0, WIDTH)
    first_token, num_rows = tl.load(tile), tl.where(num_splits > 1, tl.load(tile + 1) * GROUP, 0)
    for row in range(tl.program_id(2), num_rows, tl.num_programs(2)):
        best, total = tl.full([], _LOWEST_SCORE, tl.float32), tl.zeros([], tl.float32)
        merged = tl.zeros([WIDTH], tl.float32)
        for start in range(0, num_splits, SPLITS):
            splits = start + tl.arange(0, SPLITS)
            parts, live = ((first + splits) * KV_HEADS + kv_head) * ROWS + row, splits < num_splits
            logs = tl.load(log_sums + parts, live, other=float("-inf"))
            mixed = tl.load(partials + parts[:, None] * WIDTH + columns[None, :], live[:, None], 0)
            new_best = tl.maximum(best, tl.max(logs))
            weights, decay = tl.exp2(logs - new_best), tl.exp2(best - new_best)
            total = total * decay + tl.sum(weights)
            merged = merged * decay + tl.sum(mixed * weights[:, None], 0)
            best = new_best
        head = _head_of(first_token, kv_head, row, GROUP, KV_HEADS)
        tl.store(attended + head * HEAD_DIM + columns, merged / total, columns < HEAD_DIM)


@triton.jit
def _head_of(
    first_token: tl.tensor,
    kv_head: tl.tensor,
    row: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
) -> tl.tensor:
    """A tile's row, as an index among all the batch's query heads."""
    return ((first_token + row // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # it would multiply bfloat16's bits as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right)
