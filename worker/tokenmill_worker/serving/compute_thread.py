"""The compute thread: it steps the engine while there is work, and never waits on Redis."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import TypeAlias

from tokenmill.events import Ended, Event
from tokenmill.jobs import Status
from tokenmill_worker.interface import Engine, RemoteEngine
from tokenmill_worker.serving.leases import JobLease

logger = logging.getLogger(__name__)

StepEvents: TypeAlias = list[tuple[JobLease, Event]]


class EngineLoop:
    """Any thread may call its public methods. They take effect between steps, in order."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.deliver: Callable[[StepEvents], object] = lambda _: None
        """Called on the compute thread after every step. It must not block."""
        self.busy_since: float | None = None
        """When the step in hand began, on the monotonic clock. None while there is no work."""
        self.cache_use: tuple[Sequence[JobLease], int] = ((), 0)
        """After the last step: the jobs in the engine, and the KV cache that they took together.
        It stays empty for an engine that does not count its free blocks."""
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._leases: dict[str, JobLease] = {}
        self._is_stopped = False
        self._interrupt = engine.interrupt if isinstance(engine, RemoteEngine) else lambda: None

    @property
    def busy_seconds(self) -> float:
        since = self.busy_since
        return 0.0 if since is None else time.monotonic() - since

    def between_steps(self, call: Callable[[], None]) -> None:
        self._commands.put(call)
        self._interrupt()

    def change(
        self, abort: Sequence[JobLease], add: Sequence[tuple[JobLease, list[Event]]]
    ) -> None:
        """Each added lease comes with its job's log so far."""
        self.between_steps(partial(self._change, abort, add))

    def stop(self) -> None:
        self.between_steps(self._stop)

    def run(self) -> None:
        """Returns after `stop`. An exception means that the engine is unusable."""
        while not self._is_stopped:
            if self._leases and self._commands.empty():
                work = self._step
            else:
                self.busy_since = None
                work = self._commands.get()
            self.busy_since = time.monotonic()
            work()

    def _step(self) -> None:
        # Events carry their lease, so none can be taken for a later tenure of the same job.
        events = [(self._leases[job_id], event) for job_id, event in self.engine.step()]
        for lease, event in events:
            if isinstance(event, Ended):
                del self._leases[lease.job.id]
        if (free := self.engine.stats.free_tokens) is not None:
            self.cache_use = (tuple(self._leases.values()), self.engine.capacity.tokens - free)
        self.deliver(events)

    def _change(
        self, abort: Sequence[JobLease], add: Sequence[tuple[JobLease, list[Event]]]
    ) -> None:
        for lease in abort:
            if self._leases.get(lease.job.id) is lease:
                del self._leases[lease.job.id]
                self.engine.abort(lease.job.id)
        for lease, log in add:
            try:
                self.engine.add(lease.job, log, lease.priority)
            except Exception as error:
                logger.exception("job %s could not be started", lease.job.id)
                self.engine.abort(lease.job.id)
                message = f"The worker could not start this job: {type(error).__name__}."
                self.deliver([(lease, Ended(Status.FAILED, "engine_error", message))])
            else:
                self._leases[lease.job.id] = lease

    def _stop(self) -> None:
        self._is_stopped = True
