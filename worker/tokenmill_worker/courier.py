"""Carries events to the store and claims back from it, while the engine computes its next step."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress

from tokenmill.broker.consumer import Claim, Consumer, Reply, Write
from tokenmill.broker.fleet import WorkerReport
from tokenmill.broker.footprint import Footprint
from tokenmill.broker.store import StoreUnavailable
from tokenmill.events import Event
from tokenmill.jobs import Status
from tokenmill_worker.leases import Lease, displaced, free_room
from tokenmill_worker.loop import EngineLoop, StepEvents
from tokenmill_worker.observer import Observer

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_SHORTEST_WAIT_SECONDS = 0.02
_LONGEST_HEARTBEAT_SECONDS = 1.0
_HAND_BACK_SECONDS = 5.0


class Courier:
    """Lives on an event loop of its own thread. It is the listener on the worker's wake channel."""

    def __init__(
        self,
        consumer: Consumer,
        engine_loop: EngineLoop,
        *,
        lease_seconds: float,
        report: Callable[[int], WorkerReport],
        observer: Observer,
    ) -> None:
        """`report` is given the number of jobs held."""
        self._consumer = consumer
        self._engine_loop = engine_loop
        self._capacity = engine_loop.engine.capacity
        self._heartbeat_seconds = min(lease_seconds / 4, _LONGEST_HEARTBEAT_SECONDS)
        self._report = report
        self._observer = observer
        self._leases: dict[str, Lease] = {}
        self._refusals: list[Write] = []
        self._wanted = asyncio.Event()
        self._next_heartbeat = -math.inf
        self._is_leaving = False

    def on_step(self, events: StepEvents) -> None:
        for lease, event in events:
            lease.record(event)
        self._observer.on_step(events)
        self._wanted.set()

    def on_message(self, message: bytes) -> None:
        self._wanted.set()

    def on_subscribed(self) -> None:
        self._wanted.set()

    def on_tick(self) -> None:
        pass

    def leave(self) -> None:
        """Makes `run` write what it has, hand every job back and return."""
        self._is_leaving = True
        self._wanted.set()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while not self._is_leaving:
            self._wanted.clear()
            try:
                reply = await self._exchange()
            except StoreUnavailable:
                self._reconcile_next()  # the reply that was lost may have held claims
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            wait = min(self._next_heartbeat - time.monotonic(), reply.next_expiry_seconds)
            timer = loop.call_later(max(wait, _SHORTEST_WAIT_SECONDS), self._wanted.set)
            await self._wanted.wait()
            timer.cancel()
        await self._hand_everything_back()

    async def _exchange(self) -> Reply:
        is_heartbeat = time.monotonic() >= self._next_heartbeat
        leases = list(self._leases.values())
        writes = [lease.to_write() for lease in leases]
        reply = await self._consumer.exchange(
            writes + self._refusals,
            free_room(leases, self._capacity),
            report=self._report(sum(not lease.ending for lease in leases))
            if is_heartbeat
            else None,
            reconcile=is_heartbeat,
        )
        if is_heartbeat:
            self._next_heartbeat = time.monotonic() + self._heartbeat_seconds
        self._refusals = []
        for lease, write in zip(leases, writes, strict=True):
            lease.confirm(write)
        if reply.gone or reply.claims:
            self._apply(reply)
        return reply

    def _apply(self, reply: Reply) -> None:
        dropped = [self._leases.pop(job_id) for job_id in reply.gone if job_id in self._leases]
        if any(lease.ending is None for lease in dropped):
            self._wanted.set()  # their room was still counted as taken
        added = [started for claim in reply.claims if (started := self._start(claim))]
        if added:
            most_urgent = min(lease.priority for lease, _ in added)
            for lease in displaced(self._leases.values(), self._capacity, most_urgent):
                logger.debug("job %s makes way for more urgent work", lease.job.id)
                dropped.append(self._leases.pop(lease.job.id))
                self._reconcile_next()
        self._observer.on_release(dropped)
        self._engine_loop.change(dropped, [each for each in added if each[0] not in dropped])

    def _start(self, claim: Claim) -> tuple[Lease, list[Event]] | None:
        try:
            job, log = claim.read()
        except ValueError as error:
            logger.error("job %s cannot be read: %s", claim.job_id, error)
            ending = (Status.FAILED, "unreadable_job", f"The worker cannot read this job: {error}")
            self._refusals.append(Write(claim.job_id, claim.lease, 0, [], 0, 0, ending))
            self._observer.on_refusal()
            self._wanted.set()
            return None
        if claim.failed_over:
            logger.info("job %s continues from entry %d of its log", job.id, len(log))
        lease = Lease(job, claim.lease, claim.priority, Footprint.of(job), claim.is_suspect)
        lease.replay(log)
        self._leases[job.id] = lease
        self._observer.on_claim(lease, failed_over=claim.failed_over)
        return lease, log

    def _reconcile_next(self) -> None:
        self._next_heartbeat = -math.inf
        self._wanted.set()

    async def _hand_everything_back(self) -> None:
        writes = [lease.to_write() for lease in self._leases.values()] + self._refusals
        with suppress(TimeoutError):
            async with asyncio.timeout(_HAND_BACK_SECONDS):
                while True:
                    with suppress(StoreUnavailable):
                        await self._consumer.exchange(writes, [], leaving=True)
                        logger.info("left the fleet and handed back %d jobs", len(self._leases))
                        return
                    await asyncio.sleep(_RETRY_SECONDS)
        logger.warning("could not hand jobs back; they move on when their leases run out")
