"""Shares out a step's attention among programs, by the keys that each tile has to read.

A tile with more than a fair share of the step's keys is *split* along them. A *part* is one split,
or a tile that stays whole. The plan is made on the device, once for all the layers of a step, so
that a graph keeps its grid while the sequences in it change.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tokenmill_worker.kernels.gpu.inputs import TILE_WORDS
from tokenmill_worker.kernels.gpu.sources import KernelSource, describe

_TILE_WORDS = tl.constexpr(TILE_WORDS)
_BLOCK = 256


@dataclass(frozen=True, slots=True)
class Splits:
    """The parts of split tiles come first, since they are the longest, and unused parts last."""

    owners: Tensor
    """[most parts]: the tile of each part, or -1."""
    spans: Tensor
    """[tiles, 2]: the first part of each tile, and its number of parts."""
    most_split_parts: int


def split_tiles(tiles: Tensor, window: int, num_shares: int, least_share: int) -> Splits:
    """A share is a whole number of `least_share` keys, and no part has more than one share."""
    num_tiles = len(tiles) // TILE_WORDS
    # Rounding up gives each tile at most one more part, and at most doubles a split tile's.
    owners, spans = tiles.new_empty(num_shares + num_tiles), tiles.new_empty((num_tiles, 2))
    plan_splits[(1,)](tiles, owners, spans, num_tiles, window, num_shares, least_share, _BLOCK)
    return Splits(owners, spans, min(2 * num_shares, len(owners)))


def split_source() -> KernelSource:
    types = dict.fromkeys(plan_splits.arg_names, "i32")
    types |= dict.fromkeys(["tiles", "owners", "spans"], "*i32")
    return describe(plan_splits, types, {"BLOCK": _BLOCK})


@triton.jit
def keys_of(first_position: tl.tensor, count: tl.tensor, window: tl.tensor) -> tl.tensor:
    """The first position that a tile sees, and the one after its last."""
    return tl.maximum(first_position - window + 1, 0), first_position + count


@triton.jit(do_not_specialize=["num_tiles", "window", "num_shares", "least_share"])
def plan_splits(
    tiles: tl.tensor,
    owners: tl.tensor,
    spans: tl.tensor,
    num_tiles: tl.tensor,
    window: tl.tensor,
    num_shares: tl.tensor,
    least_share: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    lanes = tl.arange(0, BLOCK)
    total = tl.zeros([], tl.int64)
    for start in range(0, num_tiles, BLOCK):
        total += tl.sum(_count_keys(tiles, start + lanes, num_tiles, window).to(tl.int64))
    share = tl.maximum(tl.cdiv(total, num_shares * least_share), 1).to(tl.int32) * least_share

    num_parts = tl.zeros([], tl.int32)
    for takes_whole in tl.static_range(2):
        for start in range(0, num_tiles, BLOCK):
            # Backwards, since a prompt's last tiles see the most keys.
            indexes = num_tiles - 1 - start - lanes
            counts = tl.cdiv(_count_keys(tiles, indexes, num_tiles, window), share)
            is_taken = (indexes >= 0) & ((counts <= 1) if takes_whole else (counts > 1))
            counts = tl.where(is_taken, counts, 0)
            firsts = num_parts + tl.cumsum(counts, 0) - counts
            tl.store(spans + 2 * indexes, firsts, is_taken)
            tl.store(spans + 2 * indexes + 1, counts, is_taken)
            for split in range(tl.max(counts)):
                tl.store(owners + firsts + split, indexes, split < counts)
            num_parts += tl.sum(counts)
    for start in range(num_parts, num_shares + num_tiles, BLOCK):
        tl.store(owners + start + lanes, -1, start + lanes < num_shares + num_tiles)


@triton.jit
def _count_keys(
    tiles: tl.tensor, indexes: tl.tensor, num_tiles: tl.tensor, window: tl.tensor
) -> tl.tensor:
    words, live = tiles + indexes * _TILE_WORDS, (indexes >= 0) & (indexes < num_tiles)
    begin, end = keys_of(tl.load(words + 2, live, 0), tl.load(words + 1, live, 0), window)
    return end - begin
