"""Lays a batch out as one array of words, which reaches the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tokenmill_worker.kernels.batch import Batch, Indices
from tokenmill_worker.kernels.interface import Geometry

PADDING = -1
"""The position and the slot of a token that only fills a graph. It touches no cache block."""
SHORT = 2**30
"""Added to the positions of a short sequence, so that only LongRoPE pays for the mark."""
TILE_WORDS = 4
_ALIGNMENT = 4  # words. Triton compiles a kernel anew for a pointer that is not 16-byte aligned


@dataclass(frozen=True, slots=True)
class Inputs:
    """A batch on the device.

    A *tile* is a run of one sequence's new tokens that one attention program takes. Its words are
    its first token, its number of tokens, its first position, and where its block table starts.
    One of four zeros only fills a graph.
    """

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor
    short_tiles: Tensor
    long_tiles: Tensor
    tables: Tensor
    """Last, so that no other field moves when the sequences grow."""


def tile_rows(geometry: Geometry) -> tuple[int, int]:
    """The query heads in a short tile and in a long one. `tl.dot` needs 16, and is fast at 64."""
    group = geometry.num_heads // geometry.num_kv_heads
    least = 1 << (group - 1).bit_length()
    return max(16, least), max(64, least)


def tile_tokens(geometry: Geometry) -> tuple[int, int]:
    """The most tokens in a short tile and in a long one."""
    group = geometry.num_heads // geometry.num_kv_heads
    short, long = tile_rows(geometry)
    return short // group, long // group


def lay_out(batch: Batch, geometry: Geometry, block_size: int) -> list[Indices]:
    """The fields of `Inputs`, on the host."""
    short, long = tile_tokens(geometry)
    counts = np.diff(batch.query_starts)
    owners = np.arange(len(counts)).repeat(counts)
    blocks, offsets = np.divmod(batch.positions, block_size)
    slots = batch.tables.blocks[batch.tables.starts[owners] + blocks] * block_size + offsets
    positions = batch.positions
    if batch.is_short is not None and geometry.has_short_frequencies:
        positions = np.where(batch.is_short[owners], positions + SHORT, positions)
    return [
        batch.token_ids,
        positions,
        np.where(batch.positions == PADDING, PADDING, slots),
        batch.logit_rows,
        _tiles(batch, np.flatnonzero(counts <= short).astype(np.int32), short),
        _tiles(batch, np.flatnonzero(counts > short).astype(np.int32), long),
        batch.tables.blocks,
    ]


def padding(num_tokens: int, num_rows: int, num_short: int, num_long: int) -> list[Indices]:
    """Fields with room for so many tokens, rows of logits and tiles, and no sequence in them."""
    absent = np.full(num_tokens, PADDING, np.int32)
    sizes = num_rows, num_short * TILE_WORDS, num_long * TILE_WORDS, 0
    return [np.zeros_like(absent), absent, absent, *(np.zeros(size, np.int32) for size in sizes)]


def stage(fields: Sequence[Indices], device: torch.device) -> Tensor:
    """The fields end to end, in memory that `device` can fetch while the host moves on.

    A step that draws nothing may end before its copy has begun, so the memory is not reused here.
    torch keeps a pool of pinned memory, and takes a block back only once its copies are done.
    """
    starts = _starts(fields)
    staged = torch.empty(starts[-1], dtype=torch.int32, pin_memory=device.type == "cuda")
    words = staged.numpy()
    for field, start in zip(fields, starts, strict=False):
        words[start : start + field.size] = field.ravel()
    return staged


def split(words: Tensor, fields: Sequence[Indices]) -> list[Tensor]:
    """Views of a copy of `stage(fields)`. The last one takes all the words that remain."""
    *starts, last, _ = _starts(fields)
    leading = zip(fields, starts, strict=False)
    return [*(words[start : start + field.size] for field, start in leading), words[last:]]


def upload(fields: Sequence[Indices], device: torch.device) -> list[Tensor]:
    return split(stage(fields, device).to(device, non_blocking=True), fields)


def _starts(fields: Sequence[Indices]) -> list[int]:
    sizes = ((field.size // _ALIGNMENT + 1) * _ALIGNMENT for field in fields)
    return list(accumulate(sizes, initial=0))


def _tiles(batch: Batch, sequences: Indices, most_tokens: int) -> Indices:
    if not len(sequences):
        return sequences
    starts = batch.query_starts
    num_tiles = -((starts[sequences] - starts[sequences + 1]) // most_tokens)
    owners = sequences.repeat(num_tiles)
    places = np.arange(len(owners)) - (num_tiles.cumsum() - num_tiles).repeat(num_tiles)
    firsts = starts[owners] + places * most_tokens
    counts = np.minimum(starts[owners + 1] - firsts, most_tokens)
    columns = firsts, counts, batch.positions[firsts], batch.tables.starts[owners]
    return np.stack(columns, axis=1).astype(np.int32)
