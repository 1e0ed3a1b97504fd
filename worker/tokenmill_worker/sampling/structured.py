"""Holds a choice to its grammar. Grammars compile on other threads, once for many choices.

llguidance is imported on those threads too, so an engine with no grammar to follow runs without it.
"""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tokenmill.catalog import ModelCard
from tokenmill.errors import GrammarError
from tokenmill_worker.heap import trim_heap

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

    from tokenmill.grammar import GrammarChecker

_CACHED_GRAMMARS = 32
_COMPILER_THREADS = 32  # made as needed, so that slow grammars do not hold up a quick one
_NO_TOKEN = 2**31  # a matcher refuses it without any work


class PrivateGrammar:
    """One job's own compilation of a grammar, for work that must not hold up another thread.

    The copies of a matcher share one lock, which is held for the whole of a mask.
    """

    def __init__(self, compile_again: Callable[[], LLMatcher]) -> None:
        self._compile_once = cache(compile_again)
        self._executor = cache(_new_executor)
        self._filler: LLMatcher | None = None

    def start(self) -> LLMatcher:
        return self._compile_once().deep_copy()

    def consume(self, matcher: LLMatcher, token_id: int) -> None:
        """`consume_token` keeps the GIL. An executor releases it, if it is given two matchers."""
        self._filler = self._filler or self.start()
        self._executor().consume_token_par([(matcher, token_id), (self._filler, _NO_TOKEN)])


class Constraint:
    """One choice's place in a grammar. Once it is `ready`, `mask` may raise GrammarError."""

    def __init__(self, compiled: Future[LLMatcher]) -> None:
        self._compiled = compiled
        self._matcher: LLMatcher | None = None
        self._is_private = False
        self._token_ids: list[int] = []
        self._num_consumed = 0
        self._bits: bytes | None = None
        self._error: str | None = None

    @property
    def ready(self) -> bool:
        return self._compiled.done()

    @property
    def is_prepared(self) -> bool:
        """Whether `mask` has no work left to do."""
        return self._bits is not None or self._error is not None

    def advance(self, token_id: int) -> None:
        self._token_ids.append(token_id)
        self._bits = None

    def prepare(self, seconds: float = math.inf, private: PrivateGrammar | None = None) -> bool:
        """Works towards the next mask, until the time is up. Returns `is_prepared`.

        Any thread but the compute thread passes the job's `private` grammar.
        """
        if not self.is_prepared and (matcher := self._catch_up(seconds, private)):
            self._bits = matcher.compute_bitmask()
            if matcher.is_error():
                from tokenmill.grammar import readable_cause

                self._error = readable_cause(matcher.get_error())
        return self.is_prepared

    def accepts(self, token_id: int, seconds: float) -> bool | None:
        """Checks one token, which costs far less than a mask. None if the time is up first.

        After False, only `mask` tells a token that is illegal from a grammar that has failed.
        """
        if matcher := self._catch_up(seconds, None):
            return matcher.validate_tokens([token_id]) == 1
        return False if self._error else None

    def mask(self, num_words: int) -> NDArray[np.int32]:
        """The tokens that may come next. After the text has ended, these are the EOS tokens."""
        self.prepare()
        if self._bits is None or self._error is not None:
            raise GrammarError(self._error)
        return np.frombuffer(self._bits, np.int32, num_words)

    def _catch_up(self, seconds: float, private: PrivateGrammar | None) -> LLMatcher | None:
        """The matcher at the end of the output. None if the time is up, or there is an error."""
        deadline = time.monotonic() + seconds
        try:
            matcher = self._matcher_for(private)
        except Exception as error:
            self._error = str(error)
            return None
        consume = private.consume if private else type(matcher).consume_token
        while self._num_consumed < len(self._token_ids):
            consume(matcher, self._token_ids[self._num_consumed])
            self._num_consumed += 1
            if time.monotonic() > deadline and self._num_consumed < len(self._token_ids):
                return None
        return matcher

    def _matcher_for(self, private: PrivateGrammar | None) -> LLMatcher:
        if private and not self._is_private:
            self._matcher, self._num_consumed, self._is_private = private.start(), 0, True
        elif self._matcher is None:
            self._matcher = self._compiled.result().deep_copy()
        return self._matcher


class GrammarCompiler:
    def __init__(self, card: ModelCard) -> None:
        self._threads = ThreadPoolExecutor(_COMPILER_THREADS, thread_name_prefix="grammar")
        self._recent: OrderedDict[str, Future[LLMatcher]] = OrderedDict()
        # Indexing holds the GIL, so it is done at start, while there is no row to stall.
        self._checker = self._threads.submit(_prepare_checker, card)

    def start(self, grammar: str) -> Constraint:
        compiled = self._recent.pop(grammar, None)
        if compiled is None:
            compiled = self._threads.submit(self._compile, grammar)
        self._recent[grammar] = compiled
        if len(self._recent) > _CACHED_GRAMMARS:
            self._recent.popitem(last=False)
        return Constraint(compiled)

    def private(self, grammar: str) -> PrivateGrammar:
        """Compiles nothing until it is used."""
        return PrivateGrammar(partial(self._compile, grammar))

    def _compile(self, grammar: str) -> LLMatcher:
        return self._checker.result().compile(grammar)


def _prepare_checker(card: ModelCard) -> GrammarChecker:
    from tokenmill.grammar import GrammarChecker

    checker = GrammarChecker(card)
    checker.prepare()
    trim_heap()  # this may end after the worker's own
    return checker


def _new_executor() -> LLExecutor:
    from llguidance import LLExecutor

    return LLExecutor(1)
