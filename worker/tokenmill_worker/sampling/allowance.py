"""How much of the compute thread's time a job's grammar and plugins may take."""

import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tokenmill.params import SamplingParams
from tokenmill_worker.sampling.background import BackgroundThread, Clock, Result
from tokenmill_worker.sampling.structured import PrivateGrammar

ROW_SECONDS = 0.00025
"""Earned with each draw. Usual masks and plugins take less."""
SHARE_OF_TIME = 0.1
"""Earned by the jobs of a step together, as time passes."""
MOST_CREDIT_SECONDS = 0.01


class Allowance:
    """One job's credit, which its choices share, and a thread for the work that it cannot afford.

    Only the time that the compute thread spends is charged. Work is expected to take as long as it
    last did, wherever that ran, so a job returns to the compute thread once it is cheap again.
    """

    def __init__(self, params: SamplingParams, grammar: PrivateGrammar | None) -> None:
        self.params = params
        self.grammar = grammar
        self.credit_seconds = MOST_CREDIT_SECONDS
        self.mask_seconds = 0.0
        """What the last mask took."""
        self.plugin_seconds = 0.0
        """What the plugins last took, for each row."""
        self.thread: BackgroundThread | None = None
        self._last_call: Future[Any] | None = None
        self._earned_at = time.monotonic()

    @property
    def is_busy(self) -> bool:
        return self._last_call is not None and not self._last_call.done()

    @property
    def has_hung(self) -> bool:
        return self.thread is not None and self.thread.has_hung

    def earn(self, now: float, num_rows: int, num_jobs: int) -> None:
        earned = (now - self._earned_at) * SHARE_OF_TIME / num_jobs
        saved = min(self.credit_seconds + earned, MOST_CREDIT_SECONDS)
        self.credit_seconds, self._earned_at = saved + num_rows * ROW_SECONDS, now

    def affords(self, seconds: float) -> bool:
        return seconds < self.credit_seconds and not self.is_busy

    def submit(
        self, function: Callable[[], Result], cpu_clock: Clock = time.thread_time
    ) -> Future[Result]:
        if self.thread is None:
            self.thread = BackgroundThread()
            weakref.finalize(self, self.thread.close)
        self._last_call = call = self.thread.submit(function, cpu_clock)
        return call
