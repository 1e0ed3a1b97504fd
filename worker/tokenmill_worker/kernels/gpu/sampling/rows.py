"""Passes over one row of logits, and searches within one block of registers.

A *key* is an int64 that ranks a token: its logit's bits, made to sort as integers, and then its id
reversed. A *cut* is the lowest key that survives. A *scale* is an inverse temperature.
"""

import triton
import triton.language as tl

from tokenmill_worker.kernels import sampling as layout

UNIT_WEIGHT = tl.constexpr(layout.UNIT_WEIGHT)
ID_BITS = tl.constexpr(24)
ID_MASK = tl.constexpr((1 << 24) - 1)
NO_CUT = tl.constexpr(-0x7F7FFFFF << 24)  # the lowest key of a finite logit
NO_KEY = tl.constexpr(-0x7F800000 << 24)  # the lowest key of minus infinity
HUGE = tl.constexpr(1 << 62)
MINUS_INFINITY = tl.constexpr(float("-inf"))
STAGES = tl.constexpr(3)  # blocks in flight: a row has one program, which must hide its own latency
PIVOTS = tl.constexpr(8)  # a thread keeps a 64-bit sum for each, in registers


@triton.jit
def lowest_key(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << ID_BITS


@triton.jit
def key_of(values: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    return lowest_key(values) | (token_ids ^ ID_MASK).to(tl.int64)


@triton.jit
def value_of(keys: tl.tensor) -> tl.tensor:
    level = (keys >> ID_BITS).to(tl.int32)
    magnitude = tl.abs(level).to(tl.float32, bitcast=True)
    return tl.where(level < 0, -magnitude, magnitude)


@triton.jit
def token_of(keys: tl.tensor) -> tl.tensor:
    return (keys & ID_MASK).to(tl.int32) ^ ID_MASK


@triton.jit
def weight_of(values: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A scale of 0 gives every token the same weight, which turns a sum into a count."""
    return (tl.exp(tl.maximum(values - best, -1e34) * scale) * UNIT_WEIGHT + 0.5).to(tl.int64)


@triton.jit
def load_logits(row: tl.tensor, token_ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + token_ids, mask=token_ids < VOCAB, other=MINUS_INFINITY)


@triton.jit
def find_leaders(row: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """For each lane, the best key of the tokens `lane + n * BLOCK`. NaN counts as infinity.

    The k-th best leader is a close lower bound for the k-th best token.
    """
    lanes = tl.arange(0, BLOCK)
    leaders = tl.full([BLOCK], MINUS_INFINITY, tl.float32)
    leader_ids = lanes
    for start in tl.range(0, VOCAB, BLOCK, num_stages=STAGES):
        values = load_logits(row, start + lanes, VOCAB)
        values = tl.where(values == values, values, -MINUS_INFINITY)
        leader_ids = tl.where(values > leaders, start + lanes, leader_ids)
        leaders = tl.maximum(values, leaders)
    return key_of(leaders, leader_ids)


@triton.jit
def weigh(
    row: tl.tensor,
    cut: tl.tensor,
    value: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weight that survives a cut, and the number of logits above `value`."""
    total = tl.zeros([BLOCK], tl.int64)
    above = tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=STAGES):
        token_ids = start + tl.arange(0, BLOCK)
        values = load_logits(row, token_ids, VOCAB)
        total += tl.where(key_of(values, token_ids) >= cut, weight_of(values, best, scale), 0)
        above += (values > value).to(tl.int32)
    return tl.sum(total), tl.sum(above)


@triton.jit
def gather(
    row: tl.tensor,
    scratch: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    cut: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The keys from `low` to `high`, their number, and the weight that survives `cut`.

    If their number exceeds BLOCK, the keys are incomplete. A scan across the lanes costs several
    times what reading a block does, so the pass only notes its finds, in one bit for each block.
    """
    lanes = tl.arange(0, BLOCK)
    count, total = tl.zeros([], tl.int32), tl.zeros([], tl.int64)
    tl.debug_barrier()  # every thread has read what the last call left in `scratch`
    for first in tl.static_range(0, VOCAB, 32 * BLOCK):
        weights = tl.zeros([BLOCK], tl.int64)
        finds, num_finds = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
        for start in tl.range(first, min(first + 32 * BLOCK, VOCAB), BLOCK, num_stages=STAGES):
            values = load_logits(row, start + lanes, VOCAB)
            keys = key_of(values, start + lanes)
            weights += tl.where(keys >= cut, weight_of(values, best, scale), 0)
            inside = ((keys >= low) & (keys <= high)).to(tl.int32)
            finds |= inside << (start - first) // BLOCK
            num_finds += inside
        total += tl.sum(weights)
        _store_finds(row, scratch, first, finds, num_finds, count, BLOCK)
        count += tl.sum(num_finds)
    tl.debug_barrier()
    return tl.load(scratch + lanes, mask=lanes < count, other=NO_KEY), count, total


@triton.jit
def _store_finds(
    row: tl.tensor,
    scratch: tl.tensor,
    first: tl.tensor,
    finds: tl.tensor,
    num_finds: tl.tensor,
    num_stored: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    places = num_stored + tl.cumsum(num_finds, 0) - num_finds
    rounds = tl.max(num_finds)
    while rounds > 0:
        lowest = finds & -finds
        # The exponent of a power of two, as a float, is the position of its bit.
        blocks = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
        token_ids = first + blocks * BLOCK + tl.arange(0, BLOCK)
        live = (finds != 0) & (places < BLOCK)
        tl.store(scratch + places, key_of(tl.load(row + token_ids, live), token_ids), live)
        finds ^= lowest
        places += 1
        rounds -= 1


@triton.jit
def cut_block(keys: tl.tensor, amounts: tl.tensor, need: tl.tensor, low: tl.tensor) -> tl.tensor:
    """The highest cut that keeps `need` of the amounts from `low` up, or `low` if none does."""
    amounts = tl.where(keys >= low, amounts, 0)
    cut = low
    if tl.sum(amounts) >= need:
        levels = (keys >> ID_BITS).to(tl.int32)
        level = _bisect(levels, amounts, need)
        rest = need - tl.sum(tl.where(levels > level, amounts, 0))
        tie = _bisect((keys & ID_MASK).to(tl.int32), tl.where(levels == level, amounts, 0), rest)
        cut = (level.to(tl.int64) << ID_BITS) | tie.to(tl.int64)
    return cut


@triton.jit
def _bisect(levels: tl.tensor, amounts: tl.tensor, need: tl.tensor) -> tl.tensor:
    """The highest level from which the amounts sum to `need`, which must be within their sum."""
    bottom = tl.min(tl.where(amounts > 0, levels, 0x7FFFFFFF))
    top = tl.max(tl.where(amounts > 0, levels, bottom))
    while bottom < top:
        middle = ((bottom.to(tl.int64) + top.to(tl.int64) + 1) >> 1).to(tl.int32)
        kept = tl.sum(tl.where(levels >= middle, amounts, 0))
        bottom = tl.where(kept >= need, middle, bottom)
        top = tl.where(kept > need, top, tl.where(kept == need, middle, middle - 1))
    return tl.min(tl.where((amounts > 0) & (levels >= bottom), levels, 0x7FFFFFFF))


@triton.jit(noinline=True)
def cut_row(
    row: tl.tensor,
    scratch: tl.tensor,
    need: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`cut_block` for a whole row: narrows the range of keys until it fits in a block."""
    above = tl.zeros([], tl.int64)
    inside = tl.full([], HUGE, tl.int64)
    rounds = tl.zeros([], tl.int32)
    # No token inside weighs less than `low` does, which bounds their number without a count.
    while (low < high) & (inside > (BLOCK - 1) * weight_of(value_of(low), best, scale)):
        pivots = _choose_pivots(low, high, best, scale, rounds)
        sums = _weigh_from_pivots(row, pivots, best, scale, VOCAB, BLOCK // 4)
        enough = (sums >= need) | (pivots == low)
        low = tl.max(tl.where(enough, pivots, low))
        high = tl.min(tl.where(enough, high, pivots - 1))
        above = tl.max(tl.where(enough, above, sums))
        inside = tl.min(tl.where(enough, sums, HUGE)) - above
        rounds += 1
    keys, _, _ = gather(row, scratch, low, high, low, best, scale, VOCAB, BLOCK)
    return cut_block(keys, weight_of(value_of(keys), best, scale), need - above, low)


@triton.jit
def _choose_pivots(
    low: tl.tensor, high: tl.tensor, best: tl.tensor, scale: tl.tensor, rounds: tl.tensor
) -> tl.tensor:
    """Even steps in value suit real logits. Even steps in key, later, end on any input."""
    steps = tl.arange(0, PIVOTS)
    by_key = low + (high - low + 1) * steps.to(tl.int64) // PIVOTS
    # This far below the best, a weight rounds to nothing.
    bottom = tl.maximum(value_of(low), best - 29.0 / tl.where(scale > 0, scale, 1.0))
    by_value = lowest_key(bottom + (value_of(high) - bottom) / PIVOTS * steps.to(tl.float32))
    by_value = tl.where(steps == 0, low, tl.minimum(tl.maximum(by_value, low), high))
    return tl.where(rounds < 3, by_value, by_key)


@triton.jit
def _weigh_from_pivots(
    row: tl.tensor,
    pivots: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The weight that would survive each pivot as the cut. A lane is one thread."""
    sums = tl.zeros([PIVOTS, LANES], tl.int64)
    for start in tl.range(0, VOCAB, LANES, loop_unroll_factor=8):
        token_ids = start + tl.arange(0, LANES)[None, :]
        values = load_logits(row, token_ids, VOCAB)
        kept = key_of(values, token_ids) >= pivots[:, None]
        sums += tl.where(kept, weight_of(values, best, scale), 0)
    return tl.sum(sums, 1)


@triton.jit
def pick_in_block(keys: tl.tensor, weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The token at `target` when the weights are laid end to end by id."""
    return -_bisect(-token_of(keys), weights, target + 1)


@triton.jit
def share_of(total: tl.tensor, fraction: tl.tensor) -> tl.tensor:
    return tl.minimum((fraction * total.to(tl.float64)).to(tl.int64), total - 1)


@triton.jit(noinline=True)
def pick_in_row(
    row: tl.tensor,
    cut: tl.tensor,
    fraction: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The token at a fraction of the surviving weight: one pass finds its block."""
    lanes, blocks = tl.arange(0, BLOCK), tl.arange(0, DEPTH)
    totals = tl.zeros([DEPTH], tl.int64)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=STAGES):
        values = load_logits(row, start + lanes, VOCAB)
        kept = tl.where(key_of(values, start + lanes) >= cut, weight_of(values, best, scale), 0)
        totals = tl.where(blocks * BLOCK == start, tl.sum(kept), totals)
    target = share_of(tl.sum(totals), fraction)
    passed = tl.cumsum(totals, 0) <= target
    token_ids = tl.sum(passed.to(tl.int32)) * BLOCK + lanes
    values = load_logits(row, token_ids, VOCAB)
    weights = tl.where(key_of(values, token_ids) >= cut, weight_of(values, best, scale), 0)
    rest = target - tl.sum(tl.where(passed, totals, 0))
    return tl.min(tl.where(tl.cumsum(weights, 0) > rest, token_ids, VOCAB))
