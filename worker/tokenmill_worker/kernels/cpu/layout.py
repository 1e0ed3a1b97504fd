"""A batch as the stages see it, checked first because they check nothing."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.kernels.cpu.jit import inline, kernel
from tokenmill_worker.kernels.cpu.memory import Integers
from tokenmill_worker.kernels.cpu.tiles import SPAN, TILE_ROWS

BLOCK_SIZE = SPAN
# Rows that meet a panel before the next panel is read. Their inputs should stay in the L2 cache.
BAND_ROWS = 144 // TILE_ROWS * TILE_ROWS

_FAULTS = (
    "query_starts does not divide the tokens among the sequences",
    "a token id is outside the vocabulary",
    "a sequence's positions are not consecutive, or lie beyond its block table or the cache",
    "a block table names a block that the cache does not have",
    "logit_rows is not an ascending list of the batch's tokens",
)


class Unit(IntEnum):
    """What a stage's number of items is a multiple of."""

    TOKEN = 0
    LOGIT_ROW = 1
    TOKEN_BAND = 2
    LOGIT_BAND = 3
    QUERY_TILE = 4


class Layout(NamedTuple):
    num_tokens: int
    num_logit_rows: int
    table_width: int
    token_ids: Integers
    positions: Integers
    query_starts: Integers
    block_tables: Integers
    logit_rows: Integers
    owners: Integers  # [tokens]: each token's sequence
    tile_starts: Integers  # [sequences + 1]: like query_starts, for tiles of one KV head's queries
    is_short: Integers = 0  # [sequences], read only for a RoPE that has short frequencies


@inline
def count_rows(layout: Any, selected: bool) -> int:
    rows: int = layout[0].num_logit_rows if selected else layout[0].num_tokens
    return rows


@inline
def count_tiles(rows: int) -> int:
    return (rows + TILE_ROWS - 1) // TILE_ROWS


@inline
def first_row(tile: int, rows: int) -> int:
    """Rows are shared evenly among tiles: one with few rows waits for its own multiply-adds."""
    return tile * rows // count_tiles(rows)


@inline
def tile_of(row: int, rows: int) -> int:
    return ((row + 1) * count_tiles(rows) - 1) // rows


def lay_out(
    batch: Batch, vocab_size: int, num_blocks: int, heads_per_kv_head: int
) -> tuple[Layout, npt.NDArray[np.int64]]:
    """The layout, and how many of each `Unit` it has. Raises ValueError for a malformed batch."""
    given = batch.token_ids, batch.positions, batch.query_starts, batch.block_tables
    arrays = [np.ascontiguousarray(array, np.int32) for array in (*given, batch.logit_rows)]
    if (fault := _find_fault(*arrays, vocab_size, num_blocks)) >= 0:
        raise ValueError(f"malformed batch: {_FAULTS[fault]}")
    token_ids, positions, starts, tables, logit_rows = arrays
    tokens, rows = len(token_ids), len(logit_rows)
    owners, tile_starts = np.empty_like(token_ids), np.empty_like(starts)
    _index_sequences(starts, heads_per_kv_head, owners, tile_starts)
    indices = token_ids, positions, starts, tables, logit_rows, owners, tile_starts
    counts = [tokens, rows, -(-tokens // BAND_ROWS), -(-rows // BAND_ROWS), tile_starts[-1]]
    layout = Layout(tokens, rows, tables.shape[1], *indices, _short_marks(batch))
    return layout, np.array(counts, np.int64)


def _short_marks(batch: Batch) -> npt.NDArray[np.int32]:
    num_sequences = len(batch.query_starts) - 1
    if batch.is_short is None:
        return np.zeros(num_sequences, np.int32)
    if batch.is_short.shape != (num_sequences,):
        raise ValueError("malformed batch: is_short does not have one mark for each sequence")
    return batch.is_short.astype(np.int32)


@kernel
def _index_sequences(starts: Any, heads_per_kv_head: int, owners: Any, tile_starts: Any) -> None:
    tile_starts[0] = 0
    for sequence in range(len(starts) - 1):
        for token in range(starts[sequence], starts[sequence + 1]):
            owners[token] = sequence
        queries = (starts[sequence + 1] - starts[sequence]) * heads_per_kv_head
        tile_starts[sequence + 1] = tile_starts[sequence] + (queries + TILE_ROWS - 1) // TILE_ROWS


@kernel
def _find_fault(
    token_ids: Any,
    positions: Any,
    starts: Any,
    tables: Any,
    logit_rows: Any,
    vocab_size: int,
    num_blocks: int,
) -> int:
    """An index into `_FAULTS`, or -1."""
    tokens, reach = len(token_ids), min(tables.shape[1], num_blocks) * BLOCK_SIZE
    if len(starts) != len(tables) + 1 or starts[0] or not starts[-1] == tokens == len(positions):
        return 0
    for sequence in range(len(tables)):
        start, end = starts[sequence], starts[sequence + 1]
        if not start <= end <= tokens:
            return 0
        for token in range(start, end):
            if not 0 <= token_ids[token] < vocab_size:
                return 1
            if not 0 <= positions[token] == positions[start] + token - start < reach:
                return 2
        for column in range(tables.shape[1]):
            if not 0 <= tables[sequence, column] < num_blocks:
                return 3
    for index in range(len(logit_rows)):
        if not (logit_rows[index - 1] if index else -1) < logit_rows[index] < tokens:
            return 4
    return -1
