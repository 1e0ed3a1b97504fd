"""Passes over one row of logits, and selection among a few of its tokens.

The first pass notes the best logit of each block. Those *peaks* bound the k-th best logit from
below, and let later passes skip most blocks. A *key* is an int64 that ranks a token: its logit's
bits, made to sort as integers, and then its id reversed. A *scale* is an inverse temperature.
"""

from typing import Any

import numpy as np

from tokenmill_worker.kernels.cpu.jit import inline, kernel
from tokenmill_worker.kernels.cpu.sampling_lanes import (
    add_exp,
    integer_total,
    lanes_at_least,
    lowest_bit,
)
from tokenmill_worker.kernels.cpu.vectors import (
    LANES,
    exp,
    fma,
    largest,
    load,
    load_some,
    maximum,
    splat,
    store,
    total,
    where_less,
)
from tokenmill_worker.kernels.sampling import UNIT_WEIGHT

# Eight vectors repay a reduction across lanes, and eight 20-bit halves of weights sum exactly.
BLOCK = 8 * LANES
NUM_BINS = 1024
LOWEST_FINITE = np.finfo(np.float32).min
ID_MASK = 2**24 - 1
_HALF_UNIT = UNIT_WEIGHT**0.5
_ROUNDER = 1.5 * 2**23  # adding it leaves a float32 no bits for a fraction


@inline
def key_of(value: Any, token_id: int) -> Any:
    bits = np.int64(np.float32(value).view(np.int32))
    return (-(bits & 0x7FFFFFFF) if bits < 0 else bits) << 24 | (ID_MASK - token_id)


@inline
def value_of(key: int) -> Any:
    magnitude = np.int32(abs(key >> 24)).view(np.float32)
    return -magnitude if key < 0 else magnitude


@inline
def token_of(key: int) -> int:
    return ID_MASK - (key & ID_MASK)


@kernel
def find_peaks(row: Any, peaks: Any) -> Any:
    """Fills `peaks`. Returns the best logit, or NaN if the row holds one."""
    best, witness = np.float32(-np.inf), splat(0.0)
    for block in range(len(peaks)):
        size = len(row) - block * BLOCK
        if size >= BLOCK:
            peak, sums = _scan_block(row, block * BLOCK, BLOCK)
        else:
            peak, sums = _scan_block(row, block * BLOCK, size)
        peaks[block] = peak
        best = peak if peak > best else best
        witness += sums
    return np.float32(np.nan) if np.isnan(total(witness)) else best


@inline
def _scan_block(row: Any, start: int, size: int) -> Any:
    """The peak, and sums in which a NaN survives. They are scaled so as never to overflow."""
    peak, sums = splat(-np.inf), splat(0.0)
    for at in range(0, BLOCK, LANES):
        values = load_some(row, start + at, size - at, -np.inf)
        peak = maximum(peak, values)
        sums = fma(values, splat(2.0**-30), sums)
    return largest(peak), sums


@kernel
def weigh_blocks(row: Any, peaks: Any, floor: Any, best: Any, scale: Any, totals: Any) -> int:
    """Fills `totals` with each block's weight from `floor` up, and returns their sum."""
    whole = 0
    for block in range(len(peaks)):
        start, size = block * BLOCK, len(row) - block * BLOCK
        if peaks[block] < floor:
            totals[block] = 0
        elif size >= BLOCK:
            totals[block] = _weigh_block(row, start, BLOCK, floor, best, scale)
        else:
            totals[block] = _weigh_block(row, start, size, floor, best, scale)
        whole += totals[block]
    return whole


@inline
def _weigh_block(row: Any, start: int, size: int, floor: Any, best: Any, scale: Any) -> int:
    """Sums the high and low halves of the weights apart: few processors turn floats to int64."""
    half, rounder = splat(_HALF_UNIT), splat(_ROUNDER)
    highs = lows = splat(0.0)
    for at in range(0, BLOCK, LANES):
        values = load_some(row, start + at, size - at, -np.inf)
        shares = exp((values - splat(best)) * splat(scale))
        scaled = where_less(values, splat(floor), splat(0.0), shares) * half
        high = (scaled + rounder) - rounder
        highs += high
        lows += fma(scaled - high, half, rounder) - rounder
    return integer_total(highs) * int(_HALF_UNIT) + integer_total(lows)


@kernel
def sum_shares(row: Any, best: Any) -> float:
    """The sum of `exp(logit - best)`."""
    whole, span = 0.0, 4 * BLOCK  # a float32 sum of many more terms would lose the small ones
    tail = len(row) - len(row) % span
    for start in range(0, tail, span):
        sums = splat(0.0)
        for at in range(0, span, LANES):
            sums = add_exp(sums, load(row, start + at) - splat(best))
        whole += total(sums)
    sums = splat(0.0)
    for at in range(tail, len(row), LANES):
        sums = add_exp(sums, load_some(row, at, len(row) - at, -np.inf) - splat(best))
    return whole + total(sums)


@kernel
def count_above(row: Any, peaks: Any, value: Any) -> int:
    count = 0
    for block in range(len(peaks)):
        if peaks[block] > value:
            above = splat(0.0)
            for at in range(block * BLOCK, (block + 1) * BLOCK, LANES):
                values = load_some(row, at, len(row) - at, -np.inf)
                above += where_less(splat(value), values, splat(1.0), splat(0.0))
            count += integer_total(above)
    return count


@inline
def gather_block(row: Any, block: int, floor: Any, keys: Any, count: int) -> int:
    """Appends the keys of the logits from a finite `floor` up. Returns the new count."""
    # A branch for every 32 tokens and not every vector, since few of them can be predicted.
    for start in range(block * BLOCK, (block + 1) * BLOCK, 32):
        found = 0
        for at in range(0, 32, LANES):
            values = load_some(row, start + at, len(row) - start - at, -np.inf)
            found |= lanes_at_least(values, splat(floor)) << at
        while found:
            token_id = start + lowest_bit(found)
            keys[count] = key_of(row[token_id], token_id)
            count += 1
            found &= found - 1
    return count


@kernel
def gather(row: Any, peaks: Any, floor: Any, keys: Any) -> int:
    """Lists the keys of the logits from a finite `floor` up, by token id. Returns their number."""
    count = 0
    for block in range(len(peaks)):
        if peaks[block] >= floor:
            count = gather_block(row, block, floor, keys, count)
    return count


@kernel
def gather_best(
    row: Any, peaks: Any, floor: Any, limit: int, keys: Any, amounts: Any, spare: Any
) -> int:
    """`gather`, of the `limit` best at most. Overwrites `amounts` and `spare`."""
    if limit <= len(peaks):
        for block in range(len(peaks)):
            keys[block], amounts[block] = key_of(peaks[block], block), 1
        floor = max(floor, value_of(find_cut(keys, amounts, len(peaks), limit, spare)))
    count = gather(row, peaks, floor, keys)
    if count <= limit:
        return count
    amounts[:count] = 1
    return keep_from(keys, amounts, count, find_cut(keys, amounts, count, limit, spare))


@kernel
def weigh_keys(keys: Any, count: int, best: Any, scale: Any, weights: Any, reals: Any) -> int:
    """Fills `weights`, with the bits that `weigh_blocks` sums, and returns their sum."""
    for at in range(count):
        reals[at] = value_of(keys[at])
    for at in range(0, count, LANES):
        store(reals, at, exp((load(reals, at) - splat(best)) * splat(scale)))
    whole = 0
    for at in range(count):
        weights[at] = np.int64(np.rint(reals[at] * np.float32(UNIT_WEIGHT)))
        whole += weights[at]
    return whole


@kernel
def find_cut(keys: Any, amounts: Any, count: int, need: int, spare: Any) -> int:
    """The highest key from which the amounts sum to `need`, which must be within their sum.

    A radix selection: each round sums the amounts into bins and keeps the bin that holds the cut.
    """
    bins = spare[2]
    while count > 1:
        low = high = keys[0]
        for at in range(count):
            low, high = min(low, keys[at]), max(high, keys[at])
        shift = 0
        while (high - low) >> shift >= min(2 * count, NUM_BINS):
            shift += 1
        chosen = (high - low) >> shift
        bins[: chosen + 1] = 0
        for at in range(count):
            bins[np.uint64((keys[at] - low) >> shift)] += amounts[at]
        while chosen > 0 and bins[chosen] < need:
            need -= bins[chosen]
            chosen -= 1
        kept = 0
        for at in range(count):
            key, place = keys[at], np.uint64(kept)
            spare[0, place], spare[1, place] = key, amounts[at]
            kept += (key - low) >> shift == chosen
        keys, amounts, count = spare[0], spare[1], kept
    return keys[0]


@kernel
def keep_from(keys: Any, amounts: Any, count: int, cut: int) -> int:
    """Closes up the keys from `cut` up, with their amounts. Returns their number."""
    kept = 0
    for at in range(count):
        key, place = keys[at], np.uint64(kept)
        keys[place], amounts[place] = key, amounts[at]
        kept += key >= cut
    return kept
