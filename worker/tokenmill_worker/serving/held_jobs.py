"""Starts the jobs that a worker has claimed, and stops those that have to make way."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from tokenmill.broker.consumer import Claim, Consumer, ExchangeResult, Room, Write
from tokenmill.broker.footprint import Footprint
from tokenmill.events import Ended, Event
from tokenmill.jobs import Status, pool_of
from tokenmill_worker.serving.compute_thread import EngineLoop, StepEvents
from tokenmill_worker.serving.health import Health, may_be_the_workers
from tokenmill_worker.serving.leases import JobLease, LeaseState
from tokenmill_worker.serving.observer import Observer
from tokenmill_worker.serving.pacing import Urgency, bounded_writes, urgency_of
from tokenmill_worker.serving.room import (
    credit_sharing,
    displaced,
    free_room,
    is_discounted,
    no_room,
)

logger = logging.getLogger(__name__)

# For each choice, more than a worker generates between two heartbeats. After a failover these are
# written one by one, or a job that kills its workers would gain a token on each, and no strike.
_RETRACED_TOKENS = 256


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
        self._abilities = consumer.abilities
        self._engine_loop = engine_loop
        self._capacity = engine_loop.engine.capacity
        self._observer = observer
        self._on_change = on_change
        self._leases: dict[str, JobLease] = {}
        self._refusals: dict[str, Write] = {}
        self._early_news: deque[str] = deque(maxlen=self._capacity.sequences)
        self.health = Health(engine_loop, self._on_probed)
        self._has_changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def num_running(self) -> int:
        return sum(not lease.ending for lease in self._leases.values())

    @property
    def num_heard(self) -> int:
        return sum(lease.is_heard for lease in self._leases.values())

    def leases_in(self, shard: str | None) -> list[JobLease]:
        return [lease for lease in self._leases.values() if shard in (None, lease.shard)]

    def num_jobs_by_shard(self) -> Counter[str]:
        return Counter(lease.shard for lease in self._leases.values() if lease.takes_room)

    def urgencies(self) -> set[tuple[str | None, Urgency]]:
        """Those that there are, each with its shard."""
        refused = {(pool_of(job_id), Urgency.NOW) for job_id in self._refusals}
        return refused | {(lease.shard, urgency_of(lease)) for lease in self._leases.values()}

    def writes(self, shard: str | None = None, least: Urgency = Urgency.HEARTBEAT) -> list[Write]:
        """For the jobs that are at least so urgent, in one shard or in all."""
        leases = [lease for lease in self.leases_in(shard) if urgency_of(lease) >= least]
        for lease in leases:
            lease.has_news = False
        refusals = (it for it in self._refusals.values() if shard in (None, pool_of(it.job_id)))
        return [*bounded_writes(leases, may_be_brief=least > Urgency.HEARTBEAT), *refusals]

    def note_news(self, job_id: str) -> None:
        """The job has been cancelled, or has gained a listener. The next write finds out which."""
        if lease := self._leases.get(job_id):
            lease.has_news = True
        else:  # its claim may be on the way
            self._early_news.append(job_id)

    def room(self) -> list[Room]:
        if self.health.is_in_doubt:
            return no_room()
        credit_sharing(*self._engine_loop.cache_use)
        return free_room(self._leases.values(), self._capacity)

    def record(self, events: StepEvents) -> None:
        for lease, event in events:
            if not isinstance(event, Ended):
                lease.record(event)
            elif lease is self.health.probe:
                self.health.on_probe_ended(event)
            elif may_be_the_workers(event):
                self.health.on_fault(lease.job.id, event)
                lease.fault = event
                if not lease.is_last_try:  # which waits for the probe
                    lease.advance(LeaseState.STOPPED)
            else:
                lease.record(event)
                if event.status is Status.COMPLETED:
                    self.health.on_completed()
        self._has_changed.set()

    def apply(self, writes: list[Write], reply: ExchangeResult) -> None:
        """Takes in the store's reply to `writes`."""
        if reply.gone:
            self._drop(reply.gone)
        for write in writes:
            if lease := self._leases.get(write.job_id):
                lease.confirm(write)
                lease.is_heard = write.job_id not in reply.unheard
                if write.cause == "outgrown":  # and no worker is larger
                    lease.log_withheld()
                    self._on_change()
        if reply.claims:
            self._take(reply.claims)
        self._has_changed.set()

    def shed_overgrown(self) -> None:
        """Hands back what no longer fits as output grows, so that another worker can run it."""
        if self._engine_loop.engine.stats.waiting_sequences:
            self._make_way(displaced(self._leases.values(), self._capacity))

    def _on_probed(self, has_passed: bool) -> None:
        """A fault on a job's last try is the request's only if the worker is sound."""
        for lease in self._leases.values():
            if lease.fault and lease.is_last_try:
                if has_passed:
                    lease.ending = lease.fault
                lease.advance(LeaseState.ENDED if has_passed else LeaseState.STOPPED)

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
            lease.logged, lease.weights = claim.log_length, self._consumer.weights
            lease.max_model_len = self._abilities.max_model_len
            lease.is_out_of_faults = claim.is_out_of_faults
            lease.mark, lease.is_heard = claim.mark, claim.is_heard
            lease.has_news = job.id in self._early_news
            if claim.failed_over or claim.is_suspect:
                lease.retraces_until = claim.log_length + _RETRACED_TOKENS * job.num_choices
            self._leases[job.id] = lease
            if len(log) == claim.log_length:
                lease.replay(log)
            if is_discounted(lease, self._capacity):
                self._on_change()  # there may be room for more
            self._observer.on_claim(lease, failed_over=claim.failed_over)
            if claim.failed_over:
                logger.info("job %s continues from entry %d of its log", job.id, lease.logged)
            if self._declines(lease):
                continue
            if len(log) < claim.log_length or claim.is_suspect:
                self._spawn(self._start_later(lease, log))
            else:
                ready.append((lease, log))
        self._engine_loop.change([], ready)
        most_urgent = min(claim.priority for claim in claims)
        self._make_way(displaced(self._leases.values(), self._capacity, most_urgent))

    def _declines(self, lease: JobLease) -> bool:
        """Hands back a job that it cannot run, whose needs release 1 did not state."""
        lease.lacks = self._abilities.lacks(lease.job)
        if not lease.lacks and lease.context_tokens <= self._abilities.max_model_len:
            return False
        lease.advance(LeaseState.STOPPED)
        self._on_change()
        return True

    def _refuse(self, claim: Claim, error: ValueError) -> None:
        """Another worker may be able to read the job, unless this was its last attempt."""
        logger.error("job %s cannot be read: %s", claim.job_id, error)
        refusal = Write(claim.job_id, claim.lease, 0, [], 0, 0, hands_back=True, cause="fault")
        if claim.is_suspect:
            refusal.ending = _unreadable(error)
            self._observer.on_refusal()
        self._refusals[claim.job_id] = refusal
        self._on_change()

    async def _start_later(self, lease: JobLease, log: list[Event]) -> None:
        """For a job whose log is too long to come with its claim, and for a suspect."""
        if len(log) < lease.logged:
            try:
                log = await self._consumer.read_log(lease.job.id, with_logprobs=False)
            except ValueError as error:
                lease.fault = Ended(*_unreadable(error))
                if lease.is_last_try:
                    lease.record(lease.fault)
                lease.advance(LeaseState.STOPPED)
                self._on_change()
                return
            if len(log) != lease.logged or isinstance(log[-1], Ended):
                lease.advance(LeaseState.STOPPED)  # it is no longer as it was claimed
                self._on_change()
                return
            lease.replay(log)
            if self._declines(lease):
                return
        if lease.state is LeaseState.ISOLATED:
            await self._isolate(lease)
            await self._consumer.begin_last_attempt(lease.job.id, lease.token)
        if self._leases.get(lease.job.id) is lease and lease.takes_room:
            self._engine_loop.change([], [(lease, log)])

    async def _isolate(self, suspect: JobLease) -> None:
        """Leaves a suspect as the only job that has yet to get a token here, and so to be blamed.

        It waits for those of a higher lane, and displaces the rest.
        """

        def unproven() -> list[JobLease]:
            others = (each for each in self._leases.values() if each is not suspect)
            return [each for each in others if not (each.has_progressed or each.ending)]

        while any(each.job.lane.priority < suspect.job.lane.priority for each in unproven()):
            self._has_changed.clear()
            await self._has_changed.wait()
        if self._leases.get(suspect.job.id) is suspect:
            await self._stop(unproven())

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
