"""Paged attention with an online softmax, for prefill and decode alike.

A program takes one tile and one key-value head. Its rows are the tile's tokens times the query
heads that share that head, so keys and values are read once for the whole group. When there are
too few programs to fill the device, each is split along the keys and a second kernel merges them.
"""

import triton
import triton.language as tl
from torch import Tensor, float32

from tokenmill_worker.kernels.gpu.inputs import TILE_WORDS, Inputs, tile_rows
from tokenmill_worker.kernels.gpu.sources import KernelSource, describe
from tokenmill_worker.kernels.interface import Geometry

_MOST_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 2  # one computes while the other waits for memory
_NO_WINDOW = 2**30
_TILE_WORDS = tl.constexpr(TILE_WORDS)
# Finite, so that a row which has seen no key yet never computes infinity minus infinity.
_LOWEST_SCORE = tl.constexpr(-1e30)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Attention:
    def __init__(self, geometry: Geometry, block_size: int, num_processors: int) -> None:
        self._kv_heads = geometry.num_kv_heads
        self._num_programs = _PROGRAMS_PER_PROCESSOR * num_processors
        width = max(triton.next_power_of_2(geometry.head_dim), 16)
        self._shapes = [
            {
                "GROUP": geometry.num_heads // geometry.num_kv_heads,
                "KV_HEADS": geometry.num_kv_heads,
                "HEAD_DIM": geometry.head_dim,
                "WIDTH": width,
                "ROWS": rows,
            }
            for rows in tile_rows(geometry)
        ]
        # Two steps' keys and values then fit the 99 KiB of shared memory of the smallest cards.
        self._loop = {"KEYS": 64 if width <= 128 else 16, "BLOCK_SIZE": block_size}

    def __call__(
        self, queries: Tensor, cache: Tensor, inputs: Inputs, window: int | None
    ) -> Tensor:
        """Queries are [tokens, heads, head_dim], and the cache is as the twin has it."""
        queries = queries.contiguous()
        attended = queries.new_empty(queries.shape)
        reach = min(window or _NO_WINDOW, _NO_WINDOW)
        for tiles, shape in zip((inputs.short_tiles, inputs.long_tiles), self._shapes, strict=True):
            if not (num_tiles := len(tiles) // TILE_WORDS):
                continue
            splits = self._count_splits(num_tiles)
            grid = num_tiles, self._kv_heads
            num_rows = num_tiles * self._kv_heads * splits * shape["ROWS"] if splits > 1 else 1
            partials = queries.new_empty((num_rows, shape["WIDTH"]), dtype=float32)
            outputs = attended, partials, queries.new_empty(num_rows, dtype=float32)
            attend_tiles[*grid, splits](
                tiles, *outputs, queries, *cache, inputs.tables, reach, **shape, **self._loop
            )
            if splits > 1:
                merge_splits[*grid, shape["ROWS"]](
                    tiles, *outputs, splits, **shape, SPLITS=_MOST_SPLITS
                )
        return attended.flatten(1)

    def sources(self, pointer: str) -> list[KernelSource]:
        types = dict.fromkeys(["attended", "queries", "keys", "values"], pointer)
        types |= {"tiles": "*i32", "tables": "*i32", "partials": "*fp32", "log_sums": "*fp32"}
        types |= {"window": "i32", "num_splits": "i32"}
        kernels = (attend_tiles, self._loop), (merge_splits, {"SPLITS": _MOST_SPLITS})
        return [
            describe(kernel, types, shape | options)
            for shape in self._shapes
            for kernel, options in kernels
        ]

    def _count_splits(self, num_tiles: int) -> int:
        """It cannot depend on the sequences' lengths, since a graph keeps its grid."""
        return min(max(self._num_programs // (num_tiles * self._kv_heads), 1), _MOST_SPLITS)


@triton.jit(do_not_specialize=["window"])
def attend_tiles(
    tiles: tl.tensor,
    attended: tl.tensor,  # [tokens, heads, HEAD_DIM]
    partials: tl.tensor,  # [tiles, KV_HEADS, splits, ROWS, WIDTH]
    log_sums: tl.tensor,  # [tiles, KV_HEADS, splits, ROWS]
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
) -> None:
    tile = tiles + tl.program_id(0) * _TILE_WORDS
    kv_head, split, num_splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    count, first_position, table = tl.load(tile + 1), tl.load(tile + 2), tables + tl.load(tile + 3)
    rows, columns = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    in_head = (columns < HEAD_DIM)[None, :]
    live = (rows < count * GROUP)[:, None]
    heads = _head_of(tl.load(tile), kv_head, rows, GROUP, KV_HEADS)
    places = heads[:, None] * HEAD_DIM + columns[None, :]
    query = tl.load(queries + places, live & in_head, other=0.0)
    positions = (first_position + rows // GROUP)[:, None]

    begin, end = tl.maximum(first_position - window + 1, 0), first_position + count
    share = tl.cdiv(end - begin, num_splits * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(end, begin + share)

    best = tl.full([ROWS], _LOWEST_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in range(begin, end, KEYS):
        seen = start + tl.arange(0, KEYS)
        # Slots past the end are never loaded: a weight of zero would not hide a stale NaN.
        written = seen < end
        blocks = tl.load(table + seen // BLOCK_SIZE, written, other=0).to(tl.int64)
        cached_heads = (blocks * BLOCK_SIZE + seen % BLOCK_SIZE) * KV_HEADS + kv_head
        cached = cached_heads[:, None] * HEAD_DIM + columns[None, :]
        key = tl.load(keys + cached, written[:, None] & in_head, other=0.0)
        value = tl.load(values + cached, written[:, None] & in_head, other=0.0)
        scores = _dot(query, tl.trans(key)) * (1.4426950408889634 * HEAD_DIM**-0.5)  # log2(e)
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
        parts = ((tl.program_id(0) * KV_HEADS + kv_head) * num_splits + split) * ROWS + rows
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
) -> None:
    """One program for each row of each tile."""
    tile = tiles + tl.program_id(0) * _TILE_WORDS
    kv_head, row = tl.program_id(1), tl.program_id(2)
    if row < tl.load(tile + 1) * GROUP:
        splits, columns = tl.arange(0, SPLITS), tl.arange(0, WIDTH)
        live = splits < num_splits
        parts = ((tl.program_id(0) * KV_HEADS + kv_head) * num_splits + splits) * ROWS + row
        logs = tl.load(log_sums + parts, live, other=float("-inf"))
        weights = tl.exp2(logs - tl.max(logs))
        mixed = tl.load(partials + parts[:, None] * WIDTH + columns[None, :], live[:, None], 0.0)
        merged = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights)
        head = _head_of(tl.load(tile), kv_head, row, GROUP, KV_HEADS)
        tl.store(attended + head * HEAD_DIM + columns, merged, columns < HEAD_DIM)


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
