"""Carries events to the store and claims back from it, while the engine computes its next step."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tokenmill.broker.consumer import Consumer, ExchangeResult, Room
from tokenmill.broker.fleet import WorkerReport
from tokenmill.broker.store import StoreUnavailable
from tokenmill.jobs import Lane
from tokenmill_worker.serving.compute_thread import EngineLoop, StepEvents
from tokenmill_worker.serving.held_jobs import HeldJobs
from tokenmill_worker.serving.observer import Observer

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_SHORTEST_WAIT_SECONDS = 0.02
_LONGEST_HEARTBEAT_SECONDS = 1.0
_HAND_BACK_SECONDS = 5.0
# In a step this long a worker claims nothing: it may be hung, and a job is better off waiting.
_LONG_STEP_SECONDS = 1.0

_HANDED_BACK = "left the fleet and handed back %d jobs"
_NOT_HANDED_BACK = "could not hand jobs back; they move on when their leases run out"


class Exchanger:
    """Lives on an event loop of its own thread. It is the listener on the worker's wake channel."""

    def __init__(
        self,
        consumer: Consumer,
        engine_loop: EngineLoop,
        *,
        lease_seconds: float,
        report: Callable[[int], WorkerReport],
        observer: Observer,
        finish_seconds: float = 0.0,
    ) -> None:
        """`report` is given the number of jobs held."""
        self._consumer = consumer
        self._engine_loop = engine_loop
        self._heartbeat_seconds = min(lease_seconds / 4, _LONGEST_HEARTBEAT_SECONDS)
        self._report = report
        self._observer = observer
        self._wanted = asyncio.Event()
        self._held_jobs = HeldJobs(consumer, engine_loop, observer, self._wanted.set)
        self._next_heartbeat = -math.inf
        self._finish_seconds = finish_seconds
        self._is_leaving = self._is_finishing = self._is_hurried = self._has_left = False
        self._is_lost = False

    @property
    def sickness(self) -> str | None:
        """Why `run` has returned, if it was not asked to."""
        return self._held_jobs.health.sickness

    def on_step(self, events: StepEvents) -> None:
        self._held_jobs.record(events)
        self._observer.on_step(events)
        self._wanted.set()

    def on_message(self, message: bytes) -> None:
        if message:
            self._held_jobs.health.on_completed_elsewhere(message.decode())
        self._wanted.set()

    def on_subscribed(self) -> None:
        self._wanted.set()

    def on_tick(self) -> None:
        pass

    def leave(self, *, at_once: bool = False) -> None:
        """Makes `run` write what it has, hand its jobs back and return.

        Unless `at_once`, it first finishes those that the others cannot continue for their weights.
        """
        self._is_leaving = True
        self._is_hurried |= at_once
        self._wanted.set()

    def on_engine_lost(self) -> None:
        """Leaves at once. Its jobs fare as if the worker had died, since one may be the cause."""
        self._is_lost = True
        self.leave(at_once=True)

    async def run(self) -> None:
        health = self._held_jobs.health
        await self._exchange_until(lambda: self._is_leaving or bool(health.sickness))
        is_hurried = self._is_hurried or not self._finish_seconds
        if is_hurried or health.is_broken or await self._drain():
            await self._hand_everything_back()

    async def _exchange_until(self, is_done: Callable[[], bool], *, draining: bool = False) -> None:
        loop = asyncio.get_running_loop()
        while not (is_done() or self._held_jobs.health.is_broken):
            self._wanted.clear()
            try:
                reply = await self._exchange(draining)
            except StoreUnavailable:
                # A heartbeat also finds any claims that were in the reply that was lost.
                self._next_heartbeat = -math.inf
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if not is_done():
                wait = min(self._next_heartbeat - time.monotonic(), reply.next_expiry_seconds)
                timer = loop.call_later(max(wait, _SHORTEST_WAIT_SECONDS), self._wanted.set)
                await self._wanted.wait()
                timer.cancel()

    async def _exchange(self, draining: bool) -> ExchangeResult:
        is_heartbeat = time.monotonic() >= self._next_heartbeat
        is_stuck = self._engine_loop.busy_seconds > _LONG_STEP_SECONDS
        writes = self._held_jobs.writes()
        reply = await self._consumer.exchange(
            writes,
            [Room(0, 0) for _ in Lane] if is_stuck else self._held_jobs.room(),
            report=self._report(self._held_jobs.num_running) if is_heartbeat else None,
            reconcile=is_heartbeat,
            draining=draining,
            finishing=self._is_finishing,
        )
        self._held_jobs.apply(writes, reply)
        self._is_finishing, self._has_left = draining, reply.has_left
        if is_heartbeat:
            self._next_heartbeat = time.monotonic() + self._heartbeat_seconds
            self._held_jobs.shed_overgrown()
            self._held_jobs.health.probe_if_in_doubt()
        return reply

    async def _drain(self) -> bool:
        """Whether jobs are left to hand back, to a store that answers."""
        held, count = self._held_jobs, self._held_jobs.num_running
        exchange_until = partial(self._exchange_until, draining=True)
        self._next_heartbeat = -math.inf
        try:
            await asyncio.wait_for(exchange_until(lambda: self._is_finishing), _HAND_BACK_SECONDS)
        except TimeoutError:
            logger.warning(_NOT_HANDED_BACK)
            return False
        if self._has_left:
            logger.info(_HANDED_BACK, count)
            return False
        message = "finishing %d jobs that need these weights, for up to %g s (--finish-seconds)"
        logger.info(message, held.num_running, self._finish_seconds)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._finish_seconds):
                await exchange_until(lambda: self._has_left or self._is_hurried)
        return True

    async def _hand_everything_back(self) -> None:
        writes, count = self._held_jobs.writes(), self._held_jobs.num_running
        with suppress(TimeoutError):
            async with asyncio.timeout(_HAND_BACK_SECONDS):
                while True:
                    with suppress(StoreUnavailable):
                        await self._consumer.exchange(writes, [], leaving=True, lost=self._is_lost)
                        logger.info(_HANDED_BACK, count)
                        return
                    await asyncio.sleep(_RETRY_SECONDS)
        logger.warning(_NOT_HANDED_BACK)
