"""Holds a choice to its grammar. Grammars compile on other threads, once for many choices."""

from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
from llguidance import LLMatcher

from tokenmill.catalog import ModelCard
from tokenmill.grammar import GrammarChecker, GrammarError, readable_cause
from tokenmill_worker.kernels.sampling import Words

_CACHED_GRAMMARS = 32
_COMPILER_THREADS = 32  # made as needed, so that slow grammars do not hold up a quick one


class Constraint:
    """One choice's place in a grammar. Once `ready`, the rest may raise GrammarError."""

    def __init__(self, compiled: Future[LLMatcher]) -> None:
        self._compiled = compiled

    @property
    def ready(self) -> bool:
        return self._compiled.done()

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def mask(self, num_words: int) -> Words:
        """The tokens that may come next. After the text has ended, these are the EOS tokens."""
        bits = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(bits, np.int32, num_words)

    @cached_property
    def _matcher(self) -> LLMatcher:
        try:
            return self._compiled.result().deep_copy()
        except Exception as error:
            raise GrammarError(str(error)) from error

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(readable_cause(self._matcher.get_error()))


class GrammarCompiler:
    def __init__(self, card: ModelCard) -> None:
        self._checker = GrammarChecker(card)
        self._threads = ThreadPoolExecutor(_COMPILER_THREADS, thread_name_prefix="grammar")
        self._recent: OrderedDict[str, Future[LLMatcher]] = OrderedDict()
        # Indexing holds the GIL, so it is done at start, while there is no row to stall.
        self._threads.submit(self._checker.prepare)

    def start(self, grammar: str) -> Constraint:
        compiled = self._recent.pop(grammar, None)
        if compiled is None:
            compiled = self._threads.submit(self._checker.compile, grammar)
        self._recent[grammar] = compiled
        if len(self._recent) > _CACHED_GRAMMARS:
            self._recent.popitem(last=False)
        return Constraint(compiled)
