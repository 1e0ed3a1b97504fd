"""Hands the chores that are due to rq, whose workers run them."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from redis import Redis, RedisError

from tokenmill.broker.store import StoreUnavailable
from tokenmill_api.chores.rq_workers import RqWorkers, own_event_loop
from tokenmill_api.chores.runner import POLL_SECONDS, ChoreRunner, OpenRunner, RunningChores
from tokenmill_api.ledger.agenda import ChoreLease

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 2


class ChoreDispatcher:
    def __init__(self, runner: ChoreRunner, connection: Redis, open_runner: OpenRunner) -> None:
        """Made on the event loop of `runner`. Each of rq's workers opens a runner of its own."""
        self._runner = runner
        self._loop = asyncio.get_running_loop()
        self._has_news = asyncio.Event()
        self._running = RunningChores(on_end=self.wake)
        self._sizes = {chore: duty.threads for chore, duty in runner.duties.items()}
        equip_thread = partial(own_event_loop, open_runner, self._running)
        self._workers = RqWorkers(connection, self._sizes, equip_thread)
        self._unqueued: set[asyncio.Task[None]] = set()
        self._is_without_rq = False

    def wake(self) -> None:
        """Any thread may call it."""
        with suppress(RuntimeError):  # a chore may outlast the event loop
            self._loop.call_soon_threadsafe(self._has_news.set)

    async def run(self) -> None:
        """Until it is cancelled."""
        self._workers.start()
        while True:
            self._has_news.clear()
            seconds = POLL_SECONDS
            with suppress(StoreUnavailable):
                seconds = min(seconds, await self._dispatch())
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._has_news.wait()

    async def stop(self) -> None:
        """Gives running chores a moment to hand their leases back."""
        self._running.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while self._running.count():
                    self._has_news.clear()
                    await self._has_news.wait()
        await asyncio.to_thread(self._workers.stop)

    async def _dispatch(self) -> float:
        """Offers only what there are threads for, since an offer's lease runs while it waits."""
        busy = self._running.count()
        room = {chore: size - busy[chore] for chore, size in self._sizes.items()}
        turns, seconds = await self._runner.agenda.take(room)
        for turn in turns:
            await self._offer(turn)
        return seconds

    async def _offer(self, turn: ChoreLease) -> None:
        """Runs it here if rq's store will not take it: only chores can empty a full store."""
        try:
            await asyncio.to_thread(self._workers.offer, turn)
        except RedisError as error:
            if not self._is_without_rq:
                logger.warning("rq's store takes no chores, so they run without it: %s", error)
            self._is_without_rq = True
            task = asyncio.create_task(self._runner.run(turn, self._running))
            self._unqueued.add(task)
            task.add_done_callback(self._unqueued.discard)
        else:
            self._is_without_rq = False
