"""A worker's exchanges with one shard, from its first heartbeat until it has left."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from tokenmill.broker.consumer import Consumer, ExchangeResult, Write
from tokenmill.broker.store import StoreUnavailable
from tokenmill_worker.serving.held_jobs import HeldJobs
from tokenmill_worker.serving.pacing import Urgency, window_seconds
from tokenmill_worker.serving.room import no_room

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_SHORTEST_WAIT_SECONDS = 0.02
_HAND_BACK_SECONDS = 5.0
_SOON_SHARE_OF_A_WINDOW = 0.25
# The event loop's timers may be this early.
_TICK_SECONDS = 0.002


@dataclass(slots=True)
class Departure:
    """How the worker is to leave the fleet."""

    finish_seconds: float
    is_asked_for: bool = False
    is_hurried: bool = False
    is_lost: bool = False


class Host(Protocol):
    """What the shards of one worker have in common."""

    held_jobs: HeldJobs
    departure: Departure
    heartbeat_seconds: float

    async def exchange(
        self, shard: "ShardExchange", writes: list[Write], *, is_heartbeat: bool
    ) -> ExchangeResult: ...

    def on_wake(self, shard: str, *, may_wait: bool) -> None: ...

    def review(self) -> None: ...


class ShardExchange:
    """It is the listener on the worker's wake channel in its shard."""

    def __init__(self, consumer: Consumer, host: Host) -> None:
        self.consumer = consumer
        self.name = consumer.shard
        self.is_draining = self.is_finishing = self.is_away = self.has_left = False
        self.is_said_to_be_full = False
        self._host = host
        self._held_jobs = host.held_jobs
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._due_at = self._next_heartbeat = self._next_window = self._next_exchange = -math.inf
        self._next_expiry = math.inf
        self.soon = -math.inf
        """Until then, claims and endings wait for an exchange that is due anyway."""
        self._fleet_streams = 0

    def on_message(self, message: bytes) -> None:
        if message == b"?":
            self._next_heartbeat = -math.inf
        elif message.startswith(b"?"):
            self._held_jobs.note_news(message[1:].decode())
        elif message in (b"", b"~"):
            self._host.on_wake(self.name, may_wait=bool(message))
        else:
            self._held_jobs.health.on_completed_elsewhere(message.decode())
        self._host.review()

    def on_subscribed(self) -> None:
        self._next_heartbeat = -math.inf
        self.on_message(b"")

    def on_tick(self) -> None:
        pass

    def schedule(self, urgencies: Iterable[Urgency], claim_at: float = math.inf) -> None:
        """Sets the time of the next exchange. Times are on the monotonic clock."""
        deadlines = {
            Urgency.HEARTBEAT: math.inf,
            Urgency.WINDOW: self._next_window,
            Urgency.NEXT: self._next_exchange,
            Urgency.SOON: self.soon,
            Urgency.NOW: -math.inf,
        }
        writes_at = (deadlines[urgency] for urgency in urgencies)
        due_at = min(*writes_at, claim_at, self._next_heartbeat, self._next_expiry)
        if (seconds := due_at - time.monotonic()) <= 0:
            self._due.set()
        elif due_at != self._due_at:
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(
                seconds + _TICK_SECONDS, self._due.set
            )
            self._due_at = due_at

    async def run(self) -> int | None:
        """Returns how many jobs it has handed back, or None if the store did not answer."""
        health, departure = self._held_jobs.health, self._host.departure
        await self._exchange_until(lambda: departure.is_asked_for or bool(health.sickness))
        if departure.is_hurried or not departure.finish_seconds or health.is_broken:
            return await self._hand_everything_back()
        return await self._drain()

    async def _exchange_until(self, is_done: Callable[[], bool]) -> None:
        while not (is_done() or self._held_jobs.health.is_broken):
            try:
                await self._exchange()
            except StoreUnavailable:
                # A heartbeat also finds any claims that were in the reply that was lost.
                self._next_heartbeat, self.is_away = -math.inf, True
                self._host.review()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            self._due.clear()
            self._due_at = math.inf
            self._host.review()
            if not is_done():
                await self._due.wait()

    async def _exchange(self) -> None:
        now = time.monotonic()
        is_heartbeat = now >= self._next_heartbeat
        if is_heartbeat:
            self._next_heartbeat = now + self._host.heartbeat_seconds
        self._next_exchange = now + window_seconds(self._held_jobs.num_running)
        least = Urgency.WINDOW if now >= self._next_window else Urgency.NEXT
        if is_heartbeat or self.is_draining:  # the store takes these for all that the worker holds
            least = Urgency.HEARTBEAT
        streams = self._held_jobs.num_heard
        self.soon = now + _SOON_SHARE_OF_A_WINDOW * window_seconds(streams)
        if least <= Urgency.WINDOW:
            self._next_window = now + window_seconds(max(self._fleet_streams, streams))
        writes = self._held_jobs.writes(self.name, least)
        reply = await self._host.exchange(self, writes, is_heartbeat=is_heartbeat)
        self.is_away, self.is_finishing, self.has_left = False, self.is_draining, reply.has_left
        self._next_expiry = time.monotonic() + max(
            reply.next_expiry_seconds, _SHORTEST_WAIT_SECONDS
        )
        if reply.survey:
            self._fleet_streams = reply.survey.interactive_jobs

    async def _drain(self) -> int | None:
        departure, count = self._host.departure, self._num_running
        self.is_draining, self._next_heartbeat = True, -math.inf
        try:
            first = self._exchange_until(lambda: self.is_finishing)
            await asyncio.wait_for(first, _HAND_BACK_SECONDS)
        except TimeoutError:
            return None
        if self.has_left:
            return count
        message = "finishing %d jobs that need these weights, for up to %g s (--finish-seconds)"
        logger.info(message, self._num_running, departure.finish_seconds)
        with suppress(TimeoutError):
            async with asyncio.timeout(departure.finish_seconds):
                await self._exchange_until(lambda: self.has_left or departure.is_hurried)
        return await self._hand_everything_back()

    async def _hand_everything_back(self) -> int | None:
        self.has_left, count = True, self._num_running
        exchange = partial(self.consumer.exchange, lost=self._host.departure.is_lost)
        with suppress(TimeoutError):
            async with asyncio.timeout(_HAND_BACK_SECONDS):
                while True:
                    writes = self._held_jobs.writes(self.name)
                    is_last = not any(write.is_partial for write in writes)
                    try:
                        reply = await exchange(writes, no_room(), leaving=is_last, may_claim=False)
                    except StoreUnavailable:
                        await asyncio.sleep(_RETRY_SECONDS)
                        continue
                    if is_last:
                        return count
                    self._held_jobs.apply(writes, reply)
        return None

    @property
    def _num_running(self) -> int:
        return sum(not lease.ending for lease in self._held_jobs.leases_in(self.name))
