"""Which tokens may come next in a choice. The engine is not trusted with that, but checked."""

import asyncio
import time
from collections.abc import Iterable, Set
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tokenmill.catalog import ModelCard
from tokenmill.engines import has_bans
from tokenmill.errors import GrammarError
from tokenmill.grammar import count_parts
from tokenmill.params import SamplingParams
from tokenmill_worker.sampling.allowance import MOST_CREDIT_SECONDS, Allowance
from tokenmill_worker.sampling.background import CALL_LIMIT_SECONDS
from tokenmill_worker.sampling.bad_words import BadWords
from tokenmill_worker.sampling.structured import Constraint, GrammarCompiler

_POLL_SECONDS = 0.002
# An engine compiles on a stack of the usual size, and dies if a deep grammar overflows that.
_MOST_PARTS_FOR_ENGINE = 1000
_REST_FACTOR = 4.0  # a costly grammar gets a fifth of a core, since the engine may need the rest


class JobFailure(Exception):
    """Ends a job with an error code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class JobRules:
    """What all the choices of a job have in common."""

    def __init__(self, params: SamplingParams, card: ModelCard, grammars: GrammarCompiler) -> None:
        self.params = params
        self.vocab_size = card.vocab_size
        self.eos_ids = card.eos_token_ids
        self.stop_ids = {t for t in (*self.eos_ids, *params.stop_token_ids) if t < self.vocab_size}
        self.allowed = frozenset(params.allowed_token_ids or ())
        self.bad_tokens = frozenset(word[0] for word in params.bad_words if len(word) == 1)
        self.bad_phrases = [word for word in params.bad_words if len(word) > 1]
        self.are_any = has_bans(params)
        self.engine_grammar = _grammar_for_engine(params)
        """Spares a choice's first call the corrections."""
        self._grammars = grammars
        self._allowance = Allowance(params, grammars.private(params.grammar or ""))
        self._is_costly = False

    def start_grammar(self) -> Constraint | None:
        return self._grammars.start(self.params.grammar) if self.params.grammar else None

    async def accepts(self, constraint: Constraint, token_id: int) -> bool:
        """False leaves it to the mask to say."""
        while not self._is_costly:
            if not constraint.ready:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            started = time.thread_time()
            verdict = constraint.accepts(token_id, _POLL_SECONDS)
            self._charge(time.thread_time() - started)
            if verdict is not None:
                return verdict
            await asyncio.sleep(0)
        return False

    async def mask(self, constraint: Constraint) -> NDArray[np.bool_]:
        """All streams share one thread, so a grammar that has been slow moves to its job's own."""
        while not (constraint.is_prepared or self._is_costly):
            if constraint.ready:
                started = time.thread_time()
                constraint.prepare(_POLL_SECONDS)
                self._charge(time.thread_time() - started)
            await asyncio.sleep(0 if constraint.ready else _POLL_SECONDS)
        if not constraint.is_prepared:
            await self._prepare_apart(constraint)
        try:
            words = constraint.mask(-(-self.vocab_size // 32))
        except GrammarError as error:
            raise JobFailure("grammar_failed", f"the grammar cannot be followed: {error}") from None
        bits = np.unpackbits(words.view(np.uint8), count=self.vocab_size, bitorder="little")
        return bits.view(np.bool_)

    def _charge(self, seconds: float) -> None:
        self._is_costly = seconds > MOST_CREDIT_SECONDS

    async def _prepare_apart(self, constraint: Constraint) -> None:
        allowance = self._allowance
        call = allowance.submit(partial(constraint.prepare, private=allowance.grammar))
        if allowance.thread:
            allowance.thread.give_way(time.monotonic() + CALL_LIMIT_SECONDS, _REST_FACTOR)
        done = asyncio.wrap_future(call)
        while not (await asyncio.wait([done], timeout=1))[0]:
            if allowance.has_hung:
                message = f"the grammar took more than {CALL_LIMIT_SECONDS:g} s for one token"
                raise JobFailure("sampling_timeout", message)


class ChoiceRules:
    """A function of the output, so giving it the logged tokens rebuilds it."""

    def __init__(self, job: JobRules, output: Iterable[int]) -> None:
        self._job = job
        self._constraint = job.start_grammar()
        self._phrases = BadWords(job.bad_phrases) if job.bad_phrases else None
        self._phrase_ends: Set[int] = frozenset()
        self.num_tokens_owed = job.params.min_tokens
        """Before a stop token may be drawn."""
        for token_id in output:
            self.advance(token_id)

    @property
    def standing_bans(self) -> Set[int]:
        """Those that hold for `num_tokens_owed` tokens, or for ever if none are owed."""
        return (
            self._job.bad_tokens | self._job.stop_ids
            if self.num_tokens_owed
            else self._job.bad_tokens
        )

    def advance(self, token_id: int) -> None:
        self.num_tokens_owed = max(self.num_tokens_owed - 1, 0)
        if self._phrases:
            self._phrase_ends = self._phrases.advance(token_id)
        if self._constraint:
            self._constraint.advance(token_id)

    async def allows(self, token_id: int) -> bool:
        job = self._job
        is_plainly_legal = not (
            token_id in job.bad_tokens
            or token_id in self._phrase_ends
            or (job.allowed and token_id not in job.allowed)
            or (self.num_tokens_owed and token_id in job.stop_ids)
            or (self._constraint and not await job.accepts(self._constraint, token_id))
        )
        return is_plainly_legal or bool((await self.mask())[token_id])

    async def mask(self) -> NDArray[np.bool_]:
        job = self._job
        mask = np.full(job.vocab_size, not job.allowed)
        mask[list(job.allowed)] = True
        if self._constraint:
            mask &= await job.mask(self._constraint)
        mask[[*job.bad_tokens, *self._phrase_ends]] = False
        if self.num_tokens_owed:
            unfinished = mask.copy()
            unfinished[list(job.stop_ids)] = False
            # A text that the grammar cannot extend ends early, which is better than failing.
            return unfinished if unfinished.any() or not self._constraint else mask
        return mask


def _grammar_for_engine(params: SamplingParams) -> str | None:
    """An engine may break where other bans leave its grammar no token."""
    if not params.grammar or params.allowed_token_ids or params.bad_words or params.min_tokens:
        return None
    return params.grammar if count_parts(params.grammar) <= _MOST_PARTS_FOR_ENGINE else None
