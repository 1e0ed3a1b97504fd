"""The sampler's kernels. Each draw has one program, so rows never wait for one another.

Passes over the row, for a draw:

    greedy                                              1
    temperature and min-p                               2
    top-k or top-p that keeps no more than about 500    2
    a wider top-k or top-p                              about 6
    logprobs                                            2 more
    a mask                                              1 more
"""

import triton
import triton.language as tl

from tokenmill.logprobs import LOWEST_LOGPROB
from tokenmill_worker.kernels import sampling as layout
from tokenmill_worker.kernels.gpu.sampling.rows import (
    HUGE,
    MINUS_INFINITY,
    NO_CUT,
    NO_KEY,
    UNIT_WEIGHT,
    cut_block,
    cut_row,
    find_leaders,
    gather,
    key_of,
    load_logits,
    lowest_key,
    pick_in_block,
    pick_in_row,
    share_of,
    token_of,
    value_of,
    weigh,
    weight_of,
)

_LOWEST_LOGPROB = tl.constexpr(LOWEST_LOGPROB)
_LAYOUT = tl.constexpr(layout.FINGERPRINT)  # naming it in a kernel puts it in the cache's key


@triton.jit(do_not_specialize=["num_changes"])
def update_slots(
    table: tl.tensor,
    places: tl.tensor,
    words: tl.tensor,
    num_changes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    changes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = changes < num_changes
    tl.store(table + tl.load(places + changes, live), tl.load(words + changes, live), live)


@triton.jit(do_not_specialize=["slot_words"])
def edit_logits(
    logits: tl.tensor,
    raw_copies: tl.tensor,
    table: tl.tensor,
    draws: tl.tensor,
    masks: tl.tensor,
    slot_words: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Applies the mask, bias, bans and penalties in place."""
    tl.static_assert(_LAYOUT >= 0)
    draw = draws + tl.program_id(0) * layout.DRAW_WORDS
    row = logits + tl.load(draw + layout.LOGITS_ROW).to(tl.int64) * VOCAB
    raw_copy = tl.load(draw + layout.RAW_COPY).to(tl.int64)
    mask = tl.load(draw + layout.MASK)
    if (raw_copy >= 0) | (mask >= 0):
        mask_words = masks + mask * ((VOCAB + 31) // 32)
        for start in range(0, VOCAB, BLOCK):
            token_ids = start + tl.arange(0, BLOCK)
            live = token_ids < VOCAB
            values = tl.load(row + token_ids, live)
            tl.store(raw_copies + raw_copy * VOCAB + token_ids, values, live & (raw_copy >= 0))
            bits = tl.load(mask_words + (token_ids >> 5), live & (mask >= 0), other=-1)
            # Adding leaves a NaN in place, to be found later.
            values += tl.where((bits >> (token_ids & 31)) & 1 != 0, 0.0, MINUS_INFINITY)
            tl.store(row + token_ids, values, live & (mask >= 0))
    tl.debug_barrier()  # an entry's token may have been another thread's above
    _apply_entries(row, table + tl.load(draw + layout.SLOT) * slot_words, BLOCK)


@triton.jit
def _apply_entries(row: tl.tensor, slot: tl.tensor, BLOCK: tl.constexpr) -> None:
    repetition = _real(slot + layout.REPETITION_PENALTY)
    presence = _real(slot + layout.PRESENCE_PENALTY)
    frequency = _real(slot + layout.FREQUENCY_PENALTY)
    num_entries = tl.load(slot + layout.NUM_ENTRIES)
    start = tl.zeros([], tl.int32)
    while start < num_entries:
        places = start + tl.arange(0, BLOCK)
        live = places < num_entries
        entries = slot + layout.FIRST_ENTRY + places * layout.ENTRY_WORDS
        token_ids = tl.load(entries + layout.ENTRY_TOKEN, live, other=0)
        counts = tl.load(entries + layout.ENTRY_COUNT, live, other=0)
        bias = tl.load(entries + layout.ENTRY_BIAS, live, other=0).to(tl.float32, bitcast=True)
        values = tl.load(row + token_ids, live, other=0.0) + bias
        penalised = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
        values = tl.where(counts >= 0, penalised, values)
        values -= tl.where(counts > 0, counts.to(tl.float32) * frequency + presence, 0.0)
        tl.store(row + token_ids, values, live)
        start += BLOCK


@triton.jit(do_not_specialize=["slot_words", "result_words"])
def draw_tokens(
    logits: tl.tensor,
    raw_copies: tl.tensor,
    table: tl.tensor,
    draws: tl.tensor,
    scratch: tl.tensor,
    results: tl.tensor,
    slot_words: tl.tensor,
    result_words: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Filters, draws and reports logprobs. DEPTH is a power of two, at least VOCAB / BLOCK."""
    tl.static_assert(_LAYOUT >= 0)
    index = tl.program_id(0)
    draw = draws + index * layout.DRAW_WORDS
    result = results + index * result_words
    slot = table + tl.load(draw + layout.SLOT) * slot_words
    row = logits + tl.load(draw + layout.LOGITS_ROW).to(tl.int64) * VOCAB

    leaders = find_leaders(row, VOCAB, BLOCK)
    top = tl.max(leaders)
    best = value_of(top)
    if tl.abs(best) == -MINUS_INFINITY:
        fault = tl.where(best < 0, layout.NOTHING_TO_DRAW, layout.INVALID_LOGITS)
        tl.store(result + layout.TOKEN, fault)
        return

    scale = _real(slot + layout.INVERSE_TEMPERATURE)
    token = tl.load(draw + layout.GIVEN_TOKEN)
    cut = tl.full([], NO_CUT, tl.int64)
    if (token < 0) & (scale > 0):
        fraction = _fraction(slot, tl.load(draw + layout.POSITION))
        token, cut = _draw(
            row, scratch + index * BLOCK, slot, leaders, fraction, scale, VOCAB, BLOCK, DEPTH
        )
    token = tl.where(token < 0, token_of(top), token)
    tl.store(result + layout.TOKEN, token)

    num_alternatives = tl.load(slot + layout.NUM_ALTERNATIVES)
    if num_alternatives >= 0:
        raw_copy = tl.load(draw + layout.RAW_COPY).to(tl.int64)
        if raw_copy >= 0:
            row = raw_copies + raw_copy * VOCAB
        processed = (tl.load(slot + layout.PROCESSED_LOGPROBS) != 0) & (scale > 0)
        cut, scale = tl.where(processed, cut, NO_CUT), tl.where(processed, scale, 1.0)
        _report(row, result, token, num_alternatives, cut, scale, VOCAB, BLOCK, DEPTH)


@triton.jit
def _draw(
    row: tl.tensor,
    scratch: tl.tensor,
    slot: tl.tensor,
    leaders: tl.tensor,
    fraction: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The token and the cut. The best tokens, the *head*, are gathered into registers, and the
    row is read again only when a filter reaches beyond them."""
    top = tl.max(leaders)
    best = value_of(top)
    top_k, top_p = tl.load(slot + layout.TOP_K), _real(slot + layout.TOP_P)
    cut = tl.maximum(lowest_key(best + _real(slot + layout.MIN_P_GAP)), NO_CUT)
    token = tl.full([], -1, tl.int32)
    total = tl.zeros([], tl.int64)
    if (top_k > 0) | (top_p < 1):
        ones = tl.full([BLOCK], 1, tl.int32)
        head_size = tl.where((top_k > 0) & (top_k <= BLOCK // 2), top_k, BLOCK // 4)
        bound = cut_block(leaders, ones, head_size, cut)
        head, count, total = gather(row, scratch, bound, top, cut, best, scale, VOCAB, BLOCK)
        bound = tl.where(count <= BLOCK, bound, HUGE)  # the head holds every key from here up

        # A filter is switched off once it has been applied.
        if (top_k > 0) & ((bound == cut) | ((count <= BLOCK) & (count >= top_k))):
            cut, top_k = cut_block(head, ones, top_k, bound), 0
            total = tl.sum(_weights_from(head, cut, best, scale))
        if top_k == 0:
            if top_p < 1:
                need, weights = _need(top_p, total), _weights_from(head, bound, best, scale)
                if tl.sum(weights) >= need:
                    cut, top_p = cut_block(head, weights, need, tl.maximum(cut, bound)), 1.0
            if (top_p >= 1) & (cut >= bound):
                weights = _weights_from(head, cut, best, scale)
                token = pick_in_block(head, weights, share_of(tl.sum(weights), fraction))

    # The head is out of the registers by now, and one loop compiles `cut_row` for both filters.
    while (top_k > 0) | (top_p < 1):
        counts = top_k > 0
        need = tl.where(counts, top_k * weight_of(best, best, 0.0), _need(top_p, total))
        cut = cut_row(row, scratch, need, cut, top, best, tl.where(counts, 0, scale), VOCAB, BLOCK)
        top_k, top_p = 0, tl.where(counts, top_p, 1.0)
        if top_p < 1:
            total, _ = weigh(row, cut, best, best, scale, VOCAB, BLOCK)
    if token < 0:
        token = pick_in_row(row, cut, fraction, best, scale, VOCAB, BLOCK, DEPTH)
    return token, cut


@triton.jit
def _weights_from(keys: tl.tensor, cut: tl.tensor, best: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(keys >= cut, weight_of(value_of(keys), best, scale), 0)


@triton.jit
def _need(top_p: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.ceil(top_p.to(tl.float64) * total.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def _fraction(slot: tl.tensor, position: tl.tensor) -> tl.tensor:
    low = tl.load(slot + layout.SEED_LOW).to(tl.int64) & 0xFFFFFFFF
    seed = (tl.load(slot + layout.SEED_HIGH).to(tl.int64) << 32) | low
    zero = tl.zeros([], tl.int32)
    first, second, _, _ = tl.philox(seed, position, tl.load(slot + layout.CHOICE), zero, zero)
    return ((first.to(tl.int64) << 21) | (second.to(tl.int64) >> 11)).to(tl.float64) * 2.0**-53


@triton.jit(noinline=True)
def _report(
    row: tl.tensor,
    result: tl.tensor,
    token: tl.tensor,
    num_alternatives: tl.tensor,
    cut: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    leaders = find_leaders(row, VOCAB, BLOCK)  # again: keeping them through the draw would spill
    best, value = value_of(tl.max(leaders)), tl.load(row + token)
    total, num_above = weigh(row, cut, value, best, scale, VOCAB, BLOCK)
    log_total = tl.log(total.to(tl.float64) / UNIT_WEIGHT)
    tl.store(result + layout.RANK, num_above + 1)
    tl.store(result + layout.LOGPROB, _logprob(key_of(value, token), cut, best, scale, log_total))
    # Each alternative is the best leader, whose lane then names a successor: no further pass.
    place = tl.zeros([], tl.int32)
    while place < num_alternatives:
        key = tl.max(leaders)
        pair = result + layout.FIRST_ALTERNATIVE + 2 * place
        tl.store(pair, token_of(key))
        tl.store(pair + 1, _logprob(key, cut, best, scale, log_total))
        lane_ids = token_of(key) % BLOCK + tl.arange(0, DEPTH) * BLOCK
        lane = key_of(load_logits(row, lane_ids, VOCAB), lane_ids)
        leaders = tl.where(leaders == key, tl.max(tl.where(lane < key, lane, NO_KEY)), leaders)
        place += 1


@triton.jit
def _logprob(
    key: tl.tensor, cut: tl.tensor, best: tl.tensor, scale: tl.tensor, log_total: tl.tensor
) -> tl.tensor:
    """As bits. The change of precision stops the compiler fusing one use and not another."""
    logprob = (((value_of(key) - best) * scale).to(tl.float64) - log_total).to(tl.float32)
    logprob = tl.where(key >= cut, tl.maximum(logprob, _LOWEST_LOGPROB), _LOWEST_LOGPROB)
    return logprob.to(tl.int32, bitcast=True)


@triton.jit
def _real(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)
