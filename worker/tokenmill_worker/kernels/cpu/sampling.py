"""The sampling kernels in Numba. One thread does all of a row, so no result depends on another."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from tokenmill.logprobs import LOWEST_LOGPROB
from tokenmill_worker.kernels import sampling as layout
from tokenmill_worker.kernels.cpu.jit import inline, kernel
from tokenmill_worker.kernels.cpu.sampling_lanes import where_bits
from tokenmill_worker.kernels.cpu.sampling_rows import (
    BLOCK,
    ID_MASK,
    LOWEST_FINITE,
    NUM_BINS,
    count_above,
    find_cut,
    find_peaks,
    gather,
    gather_best,
    gather_block,
    keep_from,
    key_of,
    sum_shares,
    token_of,
    value_of,
    weigh_blocks,
    weigh_keys,
)
from tokenmill_worker.kernels.cpu.team import Team, claim, finish
from tokenmill_worker.kernels.cpu.vectors import LANES, load_some, splat, store_some
from tokenmill_worker.kernels.sampling import NONE, UNIT_WEIGHT, SlotTable, Step, Words

_EDIT, _DRAW = 1, 2
_FEWEST_DRAWS_TO_SHARE = 6  # fewer are done before a sleeping thread wakes
_LIKELY_NUCLEUS = 2048  # top-p first tries the tokens that each hold 1 / this of the weight


class NumbaSampling:
    _raw_copies: npt.NDArray[np.float32]

    def __init__(self, threads: int | None = None) -> None:
        self._team = Team(threads)
        self._alone = Team(1)
        self._allocate(1)
        # Compiles, or loads from the cache, now and not under the first request.
        self.sample(torch.empty(0, 1), SlotTable(1), Step(*np.empty((2, 0, 1), np.int32)))

    def sample(self, logits: torch.Tensor, table: SlotTable, step: Step) -> Words:
        rows, count = logits.numpy(), len(step.draws)
        if rows.shape[1] != self._raw_copies.shape[1]:
            self._allocate(rows.shape[1])
        if step.num_raw_copies > len(self._raw_copies):
            self._raw_copies = np.empty((2 * step.num_raw_copies, rows.shape[1]), np.float32)
        results = np.zeros(step.result_shape, np.int32)
        team = self._team if count >= _FEWEST_DRAWS_TO_SHARE else self._alone
        arrays = rows, self._raw_copies, table.words, step.draws, step.masks, results
        if step.after_edits:
            team.run(_sample, count, _EDIT, *arrays, self._integers, self._reals)
            step.after_edits()
        stages = _DRAW if step.after_edits else _EDIT | _DRAW
        team.run(_sample, count, stages, *arrays, self._integers, self._reals)
        return results

    def _allocate(self, vocab_size: int) -> None:
        """Room for the worst case, for each thread. Pages that stay untouched cost nothing."""
        room = max(vocab_size + LANES, NUM_BINS)
        self._integers = np.zeros((self._team.threads, 5, room), np.int64)
        self._reals = np.zeros((self._team.threads, 2, room), np.float32)
        self._raw_copies = np.empty((0, vocab_size), np.float32)


def _named_for_layout(function: Callable[..., Any]) -> Callable[..., Any]:
    """The name is part of the cache's key."""
    function.__name__ += f"_{layout.FINGERPRINT:08x}"
    return function


@kernel
@_named_for_layout
def _sample(
    progress: Any,
    thread: int,
    stages: int,
    logits: Any,  # [rows, vocabulary]
    raw_copies: Any,  # [copies, vocabulary]
    table: Any,
    draws: Any,
    masks: Any,
    results: Any,
    integers: Any,  # [threads, 5, room]: keys, weights, and three spare rows
    reals: Any,  # [threads, 2, room]: peaks, and a spare row
) -> None:
    item = claim(progress)
    while item >= 0:
        draw = draws[item]
        row, slot = logits[draw[layout.LOGITS_ROW]], table[draw[layout.SLOT]]
        raw = row if draw[layout.RAW_COPY] == NONE else raw_copies[draw[layout.RAW_COPY]]
        if stages & _EDIT:
            if draw[layout.RAW_COPY] != NONE:
                for token_id in range(len(row)):
                    raw[token_id] = row[token_id]
            if draw[layout.MASK] != NONE:
                _apply_mask(row, masks[draw[layout.MASK]])
            _apply_entries(row, slot)
        if stages & _DRAW:
            peaks = reals[thread, 0][: -(-len(row) // BLOCK)]
            work = integers[thread, 0], integers[thread, 1], integers[thread][2:], reals[thread, 1]
            _sample_row(row, raw, slot, draw, results[item], peaks, work)
        finish(progress, 1)
        item = claim(progress)


@inline
def _apply_mask(row: Any, mask: Any) -> None:
    for at in range(0, len(row), LANES):
        # Adding leaves a NaN in place, to be found later.
        bans = where_bits(mask[at >> 5] >> (at & 31), splat(0.0), splat(-np.inf))
        store_some(row, at, len(row) - at, load_some(row, at, len(row) - at, 0.0) + bans)


@inline
def _apply_entries(row: Any, slot: Any) -> None:
    repetition = _real(slot, layout.REPETITION_PENALTY)
    presence = _real(slot, layout.PRESENCE_PENALTY)
    frequency = _real(slot, layout.FREQUENCY_PENALTY)
    for place in range(slot[layout.NUM_ENTRIES]):
        entry = layout.FIRST_ENTRY + place * layout.ENTRY_WORDS
        token_id, count = slot[entry + layout.ENTRY_TOKEN], slot[entry + layout.ENTRY_COUNT]
        value = row[token_id] + _real(slot, entry + layout.ENTRY_BIAS)
        if count >= 0:
            value = value / repetition if value > 0 else value * repetition
        if count > 0:
            value -= np.float32(count) * frequency + presence
        row[token_id] = value


@inline
def _sample_row(
    row: Any, raw: Any, slot: Any, draw: Any, result: Any, peaks: Any, work: Any
) -> None:
    best = find_peaks(row, peaks)
    if not np.isfinite(best):
        result[layout.TOKEN] = layout.NOTHING_TO_DRAW if best < 0 else layout.INVALID_LOGITS
        return
    scale = _real(slot, layout.INVERSE_TEMPERATURE)
    token, cut, whole = np.int64(draw[layout.GIVEN_TOKEN]), 0, 0
    if token == NONE and scale > 0:
        fraction = _fraction(slot, draw[layout.POSITION])
        token, cut, whole = _draw(row, peaks, best, scale, slot, fraction, work)
    elif token == NONE:
        token = np.argmax(peaks) * BLOCK
        while row[token] != best:
            token += 1
    result[layout.TOKEN] = token
    if slot[layout.NUM_ALTERNATIVES] == NONE:
        return
    if draw[layout.RAW_COPY] != NONE:
        best = find_peaks(raw, peaks)
    if slot[layout.PROCESSED_LOGPROBS] and whole:
        shares = whole / UNIT_WEIGHT
    else:
        scale, cut, shares = np.float32(1), key_of(LOWEST_FINITE, ID_MASK), sum_shares(raw, best)
    distribution = cut, best, scale, math.log(shares)
    result[layout.RANK] = count_above(raw, peaks, raw[token]) + 1
    result[layout.LOGPROB] = _logprob(key_of(raw[token], token), distribution)
    if slot[layout.NUM_ALTERNATIVES]:
        _list_alternatives(raw, peaks, slot[layout.NUM_ALTERNATIVES], distribution, result, work)


@inline
def _draw(row: Any, peaks: Any, best: Any, scale: Any, slot: Any, fraction: Any, work: Any) -> Any:
    """The token, the lowest key that survives, and the surviving weight."""
    keys, weights, spare, reals = work
    top_k, top_p = np.int64(slot[layout.TOP_K]), np.float64(_real(slot, layout.TOP_P))
    floor = max(best + _real(slot, layout.MIN_P_GAP), LOWEST_FINITE)
    if top_k:
        count = gather_best(row, peaks, floor, top_k, keys, weights, spare)
        whole = weigh_keys(keys, count, best, scale, weights, reals)
    else:
        whole = weigh_blocks(row, peaks, floor, best, scale, weights)
        if top_p == 1:
            block, rest = _locate(weights, _share_of(whole, fraction))
            weigh_keys(keys, gather_block(row, block, floor, keys, 0), best, scale, weights, reals)
            return token_of(keys[_locate(weights, rest)[0]]), key_of(floor, ID_MASK), whole
        count = _gather_nucleus(row, peaks, floor, best, scale, top_p, whole, work)
    if top_p < 1:
        cut = find_cut(keys, weights, count, _need(top_p, whole), spare)
        count = keep_from(keys, weights, count, cut)
    cut, whole = keys[0], 0
    for at in range(count):
        cut, whole = min(cut, keys[at]), whole + weights[at]
    return token_of(keys[_locate(weights, _share_of(whole, fraction))[0]]), cut, whole


@inline
def _gather_nucleus(
    row: Any, peaks: Any, floor: Any, best: Any, scale: Any, top_p: float, whole: int, work: Any
) -> int:
    """Lists and weighs enough of the best tokens to hold top-p's cut. Returns their number."""
    keys, weights, _, reals = work
    # Tokens below the second share cannot, all together, outweigh what top-p drops. The third is
    # for when rounding says otherwise.
    count = 0
    for share in (1 / _LIKELY_NUCLEUS, (1 - top_p) / len(row), 0.0):
        bound = np.float32(best + np.log(share * whole / UNIT_WEIGHT) / scale)
        count = gather(row, peaks, max(bound, floor), keys)
        if weigh_keys(keys, count, best, scale, weights, reals) >= _need(top_p, whole):
            break
    return count


@inline
def _need(top_p: float, whole: int) -> int:
    return max(math.ceil(top_p * whole), 1)


@inline
def _share_of(whole: int, fraction: float) -> int:
    return min(int(fraction * whole), whole - 1)


@inline
def _locate(weights: Any, target: int) -> tuple[int, int]:
    """Which weight holds `target` when they are laid end to end, and how far into it that is."""
    place = 0
    while target >= weights[place]:
        target -= weights[place]
        place += 1
    return place, target


@inline
def _fraction(slot: Any, position: Any) -> float:
    """Philox-4x32-10. Its words are kept in int64, where a product wraps with its bits intact."""
    word = 0xFFFFFFFF
    k0, k1 = slot[layout.SEED_LOW] & word, slot[layout.SEED_HIGH] & word
    c0, c1, c2, c3 = position & word, slot[layout.CHOICE] & word, np.int64(0), np.int64(0)
    for _ in range(10):
        a, b = np.uint64(0xD2511F53) * np.uint64(c0), np.uint64(0xCD9E8D57) * np.uint64(c2)
        low_a, high_a = np.int64(a) & word, np.int64(a) >> 32 & word
        low_b, high_b = np.int64(b) & word, np.int64(b) >> 32 & word
        c0, c1, c2, c3 = high_b ^ c1 ^ k0, low_b, high_a ^ c3 ^ k1, low_a
        k0, k1 = (k0 + 0x9E3779B9) & word, (k1 + 0xBB67AE85) & word
    return (c0 << 21 | c1 >> 11) * 2.0**-53


@inline
def _list_alternatives(
    row: Any, peaks: Any, wanted: int, distribution: Any, result: Any, work: Any
) -> None:
    keys, amounts, spare, _ = work
    count = gather_best(row, peaks, LOWEST_FINITE, np.int64(wanted), keys, amounts, spare)
    token_id = 0
    while count < wanted:  # impossible tokens fill the list
        if row[token_id] == -np.inf:
            keys[count] = key_of(row[token_id], token_id)
            count += 1
        token_id += 1
    for end in range(1, count):  # an insertion sort, of some twenty keys
        at = end
        while at and keys[at - 1] < keys[at]:
            keys[at - 1], keys[at] = keys[at], keys[at - 1]
            at -= 1
    for at in range(count):
        result[layout.FIRST_ALTERNATIVE + 2 * at] = token_of(keys[at])
        result[layout.FIRST_ALTERNATIVE + 2 * at + 1] = _logprob(keys[at], distribution)


@inline
def _logprob(key: int, distribution: Any) -> Any:
    """As bits."""
    cut, best, scale, log_shares = distribution
    logprob = (value_of(key) - best) * scale - log_shares if key >= cut else LOWEST_LOGPROB
    return np.float32(max(logprob, LOWEST_LOGPROB)).view(np.int32)


@inline
def _real(slot: Any, field: int) -> Any:
    return np.int32(slot[field]).view(np.float32)
