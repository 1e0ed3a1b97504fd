"""Starts the jobs that a worker has claimed, and stops those that have to make way."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from tokenmill.broker.consumer import Claim, Consumer, ExchangeResult, Room, Write
from tokenmill.broker.footprint import Footprint
from tokenmill.events import Ended, Event
from tokenmill.jobs import Status
from tokenmill_worker.serving.compute_thread import EngineLoop
from tokenmill_worker.serving.leases import JobLease, LeaseState
from tokenmill_worker.serving.observer import Observer
from tokenmill_worker.serving.room import displaced, free_room, is_discounted

logger = logging.getLogger(__name__)


class HeldJobs:
    """Lives on the exchanger's thread.

    A job is handed back only once the engine has let go of it. A hand-back costs no attempt, so a
    job that hangs a step would otherwise go on to hang every other worker.
    """

    def __init__(
        self,
        consumer: Consumer,
        engine_loop: EngineLoop,
        observer: Observer,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when there is something new to tell the store."""
        self._consumer = consumer
        self._engine_loop = engine_loop
        self._capacity = engine_loop.engine.capacity
        self._observer = observer
        self._on_change = on_change
        self._leases: dict[str, JobLease] = {}
        self._refusals: dict[str, Write] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def num_running(self) -> int:
        return sum(not lease.ending for lease in self._leases.values())

    def writes(self) -> list[Write]:
        return [*(lease.to_write() for lease in self._leases.values()), *self._refusals.values()]

    def room(self) -> list[Room]:
        return free_room(self._leases.values(), self._capacity)

    def apply(self, writes: list[Write], reply: ExchangeResult) -> None:
        """Takes in the store's reply to `writes`."""
        for write in writes:
            if lease := self._leases.get(write.job_id):
                lease.confirm(write)
        if reply.gone:
            self._drop(reply.gone)
        if reply.claims:
            self._take(reply.claims)

    def shed_overgrown(self) -> None:
        """Hands back what no longer fits as output grows, so that another worker can run it."""
        if self._engine_loop.engine.stats.waiting_sequences:
            self._make_way(displaced(self._leases.values(), self._capacity))

    def _drop(self, job_ids: list[str]) -> None:
        for job_id in job_ids:
            self._refusals.pop(job_id, None)
        dropped = [self._leases.pop(job_id) for job_id in job_ids if job_id in self._leases]
        self._observer.on_release(dropped)
        if interrupted := [lease for lease in dropped if lease.ending is None]:
            self._engine_loop.change(interrupted, [])
            self._on_change()  # their room was still counted as taken

    def _take(self, claims: list[Claim]) -> None:
        ready = []
        for claim in claims:
            try:
                job, log = claim.read()
            except ValueError as error:
                self._refuse(claim, error)
                continue
            state = LeaseState.ISOLATED if claim.is_suspect else LeaseState.RUNNING
            lease = JobLease(job, claim.lease, claim.priority, Footprint.of(job), state)
            lease.logged = claim.log_length
            self._leases[job.id] = lease
            if len(log) == claim.log_length:
                lease.replay(log)
            if is_discounted(lease, self._capacity):
                self._on_change()  # there may be room for more
            self._observer.on_claim(lease, failed_over=claim.failed_over)
            if claim.failed_over:
                logger.info("job %s continues from entry %d of its log", job.id, lease.logged)
            if len(log) < claim.log_length or claim.is_suspect:
                self._spawn(self._start_later(lease, log))
            else:
                ready.append((lease, log))
        self._engine_loop.change([], ready)
        most_urgent = min(claim.priority for claim in claims)
        self._make_way(displaced(self._leases.values(), self._capacity, most_urgent))

    def _refuse(self, claim: Claim, error: ValueError) -> None:
        logger.error("job %s cannot be read: %s", claim.job_id, error)
        refusal = Write(claim.job_id, claim.lease, 0, [], 0, 0, _unreadable(error))
        self._refusals[claim.job_id] = refusal
        self._observer.on_refusal()
        self._on_change()

    async def _start_later(self, lease: JobLease, log: list[Event]) -> None:
        """For a job whose log is too long to come with its claim, and for a suspect."""
        if len(log) < lease.logged:
            try:
                log = await self._consumer.read_log(lease.job.id)
            except ValueError as error:
                lease.record(Ended(*_unreadable(error)))
                return
            if len(log) != lease.logged or isinstance(log[-1], Ended):
                lease.advance(LeaseState.STOPPED)  # it is no longer as it was claimed
                return
            lease.replay(log)
        if lease.state is LeaseState.ISOLATED:
            await self._stop([other for other in self._leases.values() if other is not lease])
            await self._consumer.begin_last_attempt(lease.job.id, lease.token)
        if self._leases.get(lease.job.id) is lease and lease.takes_room:
            self._engine_loop.change([], [(lease, log)])

    def _make_way(self, leases: list[JobLease]) -> None:
        if leases:
            self._spawn(self._stop(leases))

    async def _stop(self, leases: list[JobLease]) -> None:
        for lease in leases:
            lease.advance(LeaseState.STOPPING)
        loop, has_let_go = asyncio.get_running_loop(), asyncio.Event()

        def on_compute_thread() -> None:
            with suppress(RuntimeError):  # the last step may outlast the event loop
                loop.call_soon_threadsafe(has_let_go.set)

        self._engine_loop.change(leases, [])
        self._engine_loop.between_steps(on_compute_thread)
        await has_let_go.wait()
        for lease in leases:
            lease.advance(LeaseState.STOPPED)
        self._on_change()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _unreadable(error: ValueError) -> tuple[Status, str, str]:
    return Status.FAILED, "unreadable_job", f"The worker cannot read this job: {error}"
