"""The attached engine of a model that embeds or reranks. A call holds inputs of any jobs."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

from tokenmill.catalog import ModelCard
from tokenmill.events import Ended, Event
from tokenmill.jobs import Job
from tokenmill_worker.attached.monitor import Monitor
from tokenmill_worker.attached.pooling.adapter import PoolingAdapter
from tokenmill_worker.attached.pooling.calls import Answer, PoolingCalls
from tokenmill_worker.scheduling.pooling import Input, PoolingJobs

_IDLE_STEP_SECONDS = 0.25
_DEFAULT_INPUTS = 256
_CALL_TOKENS = 2048
# With two calls open the engine never waits. More fill a GPU, but an urgent job waits for them all.
_FEWEST_CALLS, _MOST_CALLS = 2, 8
_QUICK_CALL_SECONDS = 0.25


class AttachedPoolingEngine:
    """Implements `interface.RemoteEngine`. It is made on the loop that makes its calls."""

    def __init__(
        self, adapter: PoolingAdapter, monitor: Monitor, card: ModelCard, max_inputs: int | None
    ) -> None:
        self._monitor = monitor
        self._loop = asyncio.get_running_loop()
        self._watching = self._loop.create_task(monitor.run())
        self._answers: deque[Answer] = deque()
        self._is_step_due = threading.Event()
        # The stepping thread's.
        self._jobs = PoolingJobs(
            card, max_inputs=max_inputs or _DEFAULT_INPUTS, max_step_tokens=_CALL_TOKENS
        )
        self.capacity, self.stats = self._jobs.capacity, self._jobs.stats
        self._open: dict[Future[None], list[Input]] = {}
        # The loop's.
        self._calls = PoolingCalls(adapter, monitor.confirm, self._deliver)
        self._most_open = _FEWEST_CALLS

    @property
    def lost(self) -> Future[str]:
        return self._monitor.lost

    def add(self, job: Job, log: Sequence[Event] = (), priority: int = 0) -> None:
        self._jobs.add(job, log, priority)
        self.interrupt()  # it may have ended already

    def abort(self, job_id: str) -> None:
        self._jobs.abort(job_id)
        self._close_calls()

    def step(self) -> list[tuple[str, Event]]:
        self._is_step_due.wait(_IDLE_STEP_SECONDS)
        self._is_step_due.clear()
        for _ in range(len(self._answers)):
            inputs, outcome = self._answers.popleft()
            if isinstance(outcome, Ended):
                self._jobs.end(inputs[0].owner, outcome)
            else:
                self._jobs.finish(inputs, outcome)
                self.stats.steps += 1
        self._close_calls()
        self._open_calls()
        return self._jobs.take_events()

    def interrupt(self) -> None:
        self._is_step_due.set()

    def _close_calls(self) -> None:
        """Also hangs up on those that no job waits for."""
        for call, inputs in list(self._open.items()):
            if call.done() or not any(self._jobs.holds(each.owner) for each in inputs):
                call.cancel()
                del self._open[call]

    def _open_calls(self) -> None:
        while len(self._open) < self._most_open and (inputs := self._jobs.take()):
            call = asyncio.run_coroutine_threadsafe(self._call(inputs), self._loop)
            call.add_done_callback(lambda _: self.interrupt())
            self._open[call] = inputs
        self.stats.running_sequences = sum(map(len, self._open.values()))

    async def _call(self, inputs: list[Input]) -> None:
        began = time.monotonic()
        await self._calls.answer(inputs)
        if time.monotonic() - began > _QUICK_CALL_SECONDS:
            self._most_open = max(self._most_open - 1, _FEWEST_CALLS)
        elif 2 * sum(len(each.token_ids) for each in inputs) > _CALL_TOKENS:
            self._most_open = min(self._most_open + 1, _MOST_CALLS)

    def _deliver(self, answer: Answer) -> None:
        self._answers.append(answer)
        self.interrupt()
