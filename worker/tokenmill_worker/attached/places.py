"""Shares the engine's places among jobs, and runs as many choices of each as it has places.

A choice that has to give up its place only hangs up, and later goes on from its output.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable

from tokenmill.events import Ended
from tokenmill.jobs import Status
from tokenmill_worker.attached.choice import Choice, JobContext
from tokenmill_worker.attached.rules import JobFailure
from tokenmill_worker.text.replay import JobOutputs

logger = logging.getLogger(__name__)


class RunningJob:
    """Lives on the engine's event loop."""

    def __init__(
        self, context: JobContext, outputs: JobOutputs, priority: int, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when it wants fewer places."""
        self.priority = priority
        self.running: dict[Choice, asyncio.Task[None]] = {}
        self._context = context
        self._outputs = outputs
        self._on_change = on_change
        self._paused: list[Choice] = []
        indexes = range(context.job.num_choices)
        self._unstarted = deque(each for each in indexes if each not in outputs.finished_before)
        if not self._unstarted:
            context.emit(Ended(Status.COMPLETED))

    @property
    def num_unfinished(self) -> int:
        return len(self.running) + len(self._paused) + len(self._unstarted)

    def use(self, num_places: int) -> int:
        """Returns how many choices it has paused. The last go first, so none waits for them."""
        num_paused = max(len(self.running) - num_places, 0)
        for _ in range(num_paused):
            choice, task = self.running.popitem()
            task.cancel()
            self._paused.append(choice)
        while len(self.running) < num_places:
            choice = self._paused.pop() if self._paused else self._start(self._unstarted.popleft())
            self.running[choice] = asyncio.create_task(self._run(choice))
        return num_paused

    def stop(self) -> None:
        self.use(0)
        self._paused.clear()
        self._unstarted.clear()

    def _start(self, index: int) -> Choice:
        return Choice(self._context, index, self._outputs.take_output(index))

    async def _run(self, choice: Choice) -> None:
        try:
            await choice.run()
        except JobFailure as failure:
            self._fail(failure.code, str(failure))
        except Exception as error:
            logger.exception("job %s could not be run", self._context.job.id)
            self._fail(
                "engine_error", f"The worker could not run this job: {type(error).__name__}."
            )
        else:
            del self.running[choice]
            if not self.num_unfinished:
                self._context.emit(Ended(Status.COMPLETED))
        self._on_change()

    def _fail(self, code: str, message: str) -> None:
        self.stop()
        self._context.emit(Ended(Status.FAILED, code, message))


def share_places(jobs: Iterable[RunningJob], num_places: int) -> list[tuple[RunningJob, int]]:
    """Lanes go in order, and the jobs of one share evenly what it gets."""
    shares = []
    in_order = sorted(jobs, key=lambda job: (job.priority, job.num_unfinished))
    for _, group in itertools.groupby(in_order, lambda job: job.priority):
        lane = list(group)
        for index, job in enumerate(lane):
            share = min(job.num_unfinished, -(-num_places // (len(lane) - index)))
            shares.append((job, share))
            num_places -= share
    return shares
