"""A worker whose engine computes nothing, and gives each job a token a step at a steady pace.

    python benchmarks/paced_worker.py MODEL REDIS_URL STEP_SECONDS MAX_BATCH

It uses only names of release 1, so that it runs on either release's source.
"""

import sys
import time
from collections.abc import Sequence

from tokenmill_worker.observer import Observer
from tokenmill_worker.report import Reporter
from tokenmill_worker.service import WorkerService

from tokenmill.catalog import open_model
from tokenmill.events import Ended, Event, Finished, Prefilled, Token
from tokenmill.jobs import Job, Status
from tokenmill_worker.interface import Capacity, EngineStats


class PacedEngine:
    def __init__(self, step_seconds: float, max_batch: int) -> None:
        self.capacity = Capacity(max_batch, 2**24)
        self.stats = EngineStats()
        self._step_seconds = step_seconds
        self._due = 0.0
        self._new: list[tuple[str, Event]] = []
        self._tokens_left: dict[str, int] = {}

    def add(self, job: Job, log: Sequence[Event] = (), priority: int = 0) -> None:
        assert not log, "a job that is handed on is no part of these benchmarks"
        self._new.append((job.id, Prefilled(0, 0)))
        self._tokens_left[job.id] = job.params.max_tokens

    def abort(self, job_id: str) -> None:
        del self._tokens_left[job_id]

    def step(self) -> list[tuple[str, Event]]:
        self._due = max(self._due + self._step_seconds, time.monotonic())
        time.sleep(max(self._due - time.monotonic(), 0))
        events, self._new = self._new, []
        for job_id, left in list(self._tokens_left.items()):
            events.append((job_id, Token(0, 1000 + left, " word")))
            self._tokens_left[job_id] -= 1
            if left == 1:
                events += [(job_id, Finished(0, "length")), (job_id, Ended(Status.COMPLETED))]
                del self._tokens_left[job_id]
        return events


if __name__ == "__main__":
    model, redis_url, step_seconds, max_batch = sys.argv[1:]
    card, engine = open_model(model), PacedEngine(float(step_seconds), int(max_batch))
    reporter = Reporter(card, engine, weights="0" * 16, device="cpu")
    WorkerService(
        engine,
        reporter,
        Observer(reporter.identity.id, None),
        redis_url=redis_url,
        pool=card.pool,
        lease_seconds=10,
        stall_seconds=60,
        summary_seconds=0,
    ).run()
