"""Hands due chores to rq, and runs those that rq hands back, each under a lease."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from redis import Redis, RedisError

from tokenmill.broker.store import StoreUnavailable
from tokenmill_api.chores.crew import Crew
from tokenmill_api.ledger.agenda import LEASE_SECONDS, Agenda, Chore, ChoreLease, LeaseLost

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_RENEW_SECONDS = LEASE_SECONDS / 4
_RETRY_SECONDS = 5
_DRAIN_SECONDS = 2


class Duty(NamedTuple):
    run: Callable[[ChoreLease], Awaitable[float | None]]
    """Returns the seconds until the chore is due again, or None if it is done."""
    threads: int


class Dispatcher:
    """Made on the event loop, where the chores themselves run."""

    def __init__(self, agenda: Agenda, connection: Redis, duties: Mapping[Chore, Duty]) -> None:
        self._agenda = agenda
        self._duties = duties
        self._loop = asyncio.get_running_loop()
        sizes = {chore: duty.threads for chore, duty in duties.items()}
        self._crew = Crew(connection, sizes, self._run_from_thread)
        self._running: dict[ChoreLease, asyncio.Task[None]] = {}
        self._unqueued: set[asyncio.Task[None]] = set()
        self._has_news = asyncio.Event()
        self._is_without_rq = False
        self._is_stopping = False

    def wake(self) -> None:
        self._has_news.set()

    async def run(self) -> None:
        """Until it is cancelled."""
        self._crew.start()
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
        self._is_stopping = True
        for turn in self._running:
            turn.is_over = True
        if self._running:
            await asyncio.wait(self._running.values(), timeout=_DRAIN_SECONDS)
        await asyncio.to_thread(self._crew.stop)

    async def _dispatch(self) -> float:
        """Offers only what there are threads for, since an offer's lease runs while it waits."""
        busy = Counter(turn.chore for turn in self._running)
        room = {chore: duty.threads - busy[chore] for chore, duty in self._duties.items()}
        turns, seconds = await self._agenda.take(room)
        for turn in turns:
            await self._offer(turn)
        return seconds

    async def _offer(self, turn: ChoreLease) -> None:
        """Runs it here if rq's store will not take it: only chores can empty a full store."""
        try:
            await asyncio.to_thread(self._crew.offer, turn)
        except RedisError as error:
            if not self._is_without_rq:
                logger.warning("rq's store takes no chores, so they run without it: %s", error)
            self._is_without_rq = True
            task = asyncio.create_task(self._run_turn(turn))
            self._unqueued.add(task)
            task.add_done_callback(self._unqueued.discard)
        else:
            self._is_without_rq = False

    def _run_from_thread(self, offered: ChoreLease) -> None:
        if not self._is_stopping:
            asyncio.run_coroutine_threadsafe(self._run_turn(offered), self._loop).result()

    async def _run_turn(self, offered: ChoreLease) -> None:
        with suppress(StoreUnavailable):  # the lease runs out, and the chore is due again
            if turn := await self._agenda.begin(offered):
                self._running[turn] = asyncio.create_task(self._perform(turn))
                try:
                    await self._running[turn]
                finally:
                    del self._running[turn]
                    self.wake()

    async def _perform(self, turn: ChoreLease) -> None:
        renewing = asyncio.create_task(self._keep_lease(turn))
        try:
            again_in = await self._duties[turn.chore].run(turn)
        except (LeaseLost, StoreUnavailable):
            again_in = POLL_SECONDS
        except Exception:
            logger.exception("%s %s failed, and will be tried again", turn.chore, turn.subject)
            again_in = _RETRY_SECONDS
        finally:
            renewing.cancel()
        await self._agenda.release(turn, again_in)

    async def _keep_lease(self, turn: ChoreLease) -> None:
        while not turn.is_over:
            await asyncio.sleep(_RENEW_SECONDS)
            with suppress(StoreUnavailable):
                if not await self._agenda.renew(turn):
                    turn.is_over = True
