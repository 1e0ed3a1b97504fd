"""The sampling state of one choice, kept in the form that the kernels read."""

import math
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from itertools import chain

import numpy as np
import torch

from tokenmill.errors import GrammarError
from tokenmill.params import GREEDY_TEMPERATURE, SamplingParams
from tokenmill_worker.kernels import sampling as layout
from tokenmill_worker.kernels.sampling import NONE, SlotTable, Words
from tokenmill_worker.sampling.allowance import Allowance
from tokenmill_worker.sampling.bad_words import BadWords
from tokenmill_worker.sampling.entries import Entries
from tokenmill_worker.sampling.interface import RowFailure
from tokenmill_worker.sampling.processors import History
from tokenmill_worker.sampling.structured import Constraint

_LARGEST_FACTOR = 1e30  # keeps a logit finite in float32, times or over a parameter


class FailedSlot:
    """Stands for a choice that could not be opened."""

    ready = True
    allowance = call = None

    def __init__(self, failure: RowFailure) -> None:
        self.failure = failure

    def advance(self, token_id: int) -> None:
        pass

    def close(self) -> None:
        pass


class OpenSlot:
    def __init__(
        self,
        table: SlotTable,
        params: SamplingParams,
        choice: int,
        prompt: Sequence[int],
        *,
        vocab_size: int,
        eos_token_ids: Collection[int],
        constraint: Constraint | None = None,
        history: History | None = None,
        allowance: Allowance | None = None,
    ) -> None:
        """Raises ValueError for parameters that would make a kernel misbehave."""
        repeated = prompt if params.repetition_penalty != 1 else ()
        _check_token_ids(params, repeated, vocab_size)
        header = _header(params, choice, vocab_size)
        self.position = 0
        self.failure: RowFailure | None = None
        self.history = history
        self.constraint = constraint
        self.allowance = allowance
        """Without one, a draw waits for the grammar and the plugins however long they take."""
        self.call: Future[None] | None = None
        """The latest work towards the next draw that went to the job's own thread."""
        self.processed: torch.Tensor | RowFailure | None = None
        """What the plugins made of the next draw's row there."""
        self.num_alternatives = int(header[layout.NUM_ALTERNATIVES])
        self.wants_raw_logprobs = params.logprobs is not None and params.logprobs_mode == "raw"
        self.is_masked = constraint is not None or params.allowed_token_ids is not None

        self._table = table
        self._vocab_size = vocab_size
        self._min_tokens = params.min_tokens
        self._stop_ids = {t for t in (*eos_token_ids, *params.stop_token_ids) if t < vocab_size}
        allowed = params.allowed_token_ids
        self._allowed = None if allowed is None else _mask_of(allowed, vocab_size)
        phrases = [word for word in params.bad_words if len(word) > 1]
        self._bad_words = BadWords(phrases) if phrases else None
        self._counts_output = bool(
            params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        )
        bias = {token: _bounded(value) for token, value in params.logit_bias.items()}
        bias |= {word[0]: -math.inf for word in params.bad_words if len(word) == 1}

        self.index = table.acquire()
        table.write(self.index, 0, header)
        self.entries = Entries(table, self.index, bias, repeated)
        self._ban(set())

    @property
    def ready(self) -> bool:
        if self.call and self.allowance:
            return self.call.done() or self.allowance.has_hung
        return self.constraint is None or self.constraint.ready

    def advance(self, token_id: int) -> None:
        if self.failure:
            return
        if not 0 <= token_id < self._vocab_size:
            self.failure = RowFailure("invalid_token", f"token {token_id} is not in the vocabulary")
            return
        self.position += 1
        self.call = self.processed = None
        if self._counts_output:
            self.entries.count(token_id)
        if self._bad_words:
            self._ban(self._bad_words.advance(token_id))
        elif self.position == self._min_tokens:
            self._ban(set())
        if self.history:
            self.history.append(token_id)
        if self.constraint:
            self.constraint.advance(token_id)

    def mask(self) -> Words | None:
        """The tokens that may come next. None if all may, or if this sets `failure`."""
        if self.constraint is None:
            return self._allowed
        try:
            mask = self.constraint.mask(mask_words(self._vocab_size))
        except GrammarError as error:
            self.failure = _grammar_failure(error)
            return None
        if self._allowed is not None:
            mask = mask & self._allowed
        if self.position < self._min_tokens:
            # A text that the grammar cannot extend ends early, which is better than failing.
            unfinished = mask & ~_mask_of(self._stop_ids, self._vocab_size)
            return unfinished if unfinished.any() else mask
        return mask

    def close(self) -> None:
        if self.call:
            self.call.cancel()
        if self.index != NONE:
            self._table.release(self.index)
            self.index = NONE
            self.failure = RowFailure("slot_closed", "the choice has ended")

    def _ban(self, token_ids: set[int]) -> None:
        too_early = self.position < self._min_tokens and self.constraint is None
        self.entries.ban(token_ids | self._stop_ids if too_early else token_ids)


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def _mask_of(token_ids: Collection[int], vocab_size: int) -> Words:
    allowed = np.zeros(32 * mask_words(vocab_size), np.bool_)
    allowed[list(token_ids)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


def _header(params: SamplingParams, choice: int, vocab_size: int) -> Words:
    words = np.zeros(layout.FIRST_ENTRY, np.int32)
    reals, unsigned = words.view(np.float32), words.view(np.uint32)
    if params.temperature > GREEDY_TEMPERATURE:
        temperature, min_p = _bounded(params.temperature), min(params.min_p, 1)
        reals[layout.INVERSE_TEMPERATURE] = 1 / temperature
        reals[layout.MIN_P_GAP] = temperature * math.log(min_p) if min_p > 0 else -math.inf
        words[layout.TOP_K] = params.top_k if 0 < params.top_k < vocab_size else 0
        reals[layout.TOP_P] = _rounded_down(min(max(params.top_p, 0), 1))
    reals[layout.REPETITION_PENALTY] = max(_bounded(params.repetition_penalty), 1 / _LARGEST_FACTOR)
    reals[layout.PRESENCE_PENALTY] = _bounded(params.presence_penalty)
    reals[layout.FREQUENCY_PENALTY] = _bounded(params.frequency_penalty)
    if np.isnan(reals).any():
        raise ValueError("a parameter is NaN")
    unsigned[layout.SEED_HIGH], unsigned[layout.SEED_LOW] = divmod(params.seed % 2**64, 2**32)
    words[layout.CHOICE] = choice
    wanted = params.logprobs
    words[layout.NUM_ALTERNATIVES] = NONE if wanted is None else min(max(wanted, 0), vocab_size)
    words[layout.PROCESSED_LOGPROBS] = params.logprobs_mode == "processed"
    return words


def _check_token_ids(params: SamplingParams, prompt: Sequence[int], vocab_size: int) -> None:
    """The kernels index by these ids unchecked, so a stray one would reach another's row."""
    named: dict[str, Collection[int]] = {
        "prompt": prompt,
        "logit_bias": params.logit_bias,
        "allowed_token_ids": params.allowed_token_ids or (),
        "stop_token_ids": params.stop_token_ids,
        "bad_words": list(chain.from_iterable(params.bad_words)),
    }
    for name, token_ids in named.items():
        if len(token_ids) and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
            raise ValueError(f"{name} has a token that is not in the vocabulary of {vocab_size}")


def _rounded_down(share: float) -> np.float32:
    """The nearest float32 to 0.8 is above it, and would keep nine of ten equal tokens."""
    nearest = np.float32(share)
    return np.nextafter(nearest, np.float32(0)) if float(nearest) > share else nearest


def _bounded(value: float) -> float:
    return min(max(value, -_LARGEST_FACTOR), _LARGEST_FACTOR)


def _grammar_failure(error: GrammarError) -> RowFailure:
    return RowFailure("grammar_failed", f"the grammar cannot be followed: {error}")
