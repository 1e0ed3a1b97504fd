"""Runs a chore under its lease: takes the lease over, renews it meanwhile, and gives it back."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tokenmill.broker.store import StoreUnavailable
from tokenmill_api.ledger.agenda import LEASE_SECONDS, Agenda, Chore, ChoreLease, LeaseLost

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_RENEW_SECONDS = LEASE_SECONDS / 4
_RETRY_SECONDS = 5


class Duty(NamedTuple):
    run: Callable[[ChoreLease], Awaitable[float | None]]
    """Returns the seconds until the chore is due again, or None if it is done."""
    threads: int


class RunningChores:
    """Those of the whole process. Any thread may use it, since each change is one set operation."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._turns: set[ChoreLease] = set()
        self.is_stopping = False

    def count(self) -> Counter[Chore]:
        return Counter(turn.chore for turn in self._turns.copy())

    def stop(self) -> None:
        """Asks each chore to give its lease back, and lets no other begin."""
        self.is_stopping = True
        for turn in self._turns.copy():
            turn.is_over = True

    @contextmanager
    def including(self, turn: ChoreLease) -> Iterator[None]:
        self._turns.add(turn)
        if self.is_stopping:
            turn.is_over = True
        try:
            yield
        finally:
            self._turns.remove(turn)
            self._on_end()


@dataclass(frozen=True, slots=True)
class ChoreRunner:
    """Belongs to one event loop, as the connections of its agenda and its duties do."""

    agenda: Agenda
    duties: Mapping[Chore, Duty]

    async def run(self, offered: ChoreLease, running: RunningChores) -> None:
        with suppress(StoreUnavailable):  # the lease runs out, and the chore is due again
            if not running.is_stopping and (turn := await self.agenda.begin(offered)):
                with running.including(turn):
                    await self.agenda.release(turn, await self._perform(turn))

    async def _perform(self, turn: ChoreLease) -> float | None:
        renewing = asyncio.create_task(self._keep_lease(turn))
        try:
            return await self.duties[turn.chore].run(turn)
        except (LeaseLost, StoreUnavailable):
            return POLL_SECONDS
        except Exception:
            logger.exception("%s %s failed, and will be tried again", turn.chore, turn.subject)
            return _RETRY_SECONDS
        finally:
            renewing.cancel()

    async def _keep_lease(self, turn: ChoreLease) -> None:
        while not turn.is_over:
            await asyncio.sleep(_RENEW_SECONDS)
            with suppress(StoreUnavailable):
                if not await self.agenda.renew(turn):
                    turn.is_over = True


OpenRunner: TypeAlias = Callable[[], AbstractAsyncContextManager[ChoreRunner]]
"""Makes a runner for the event loop on which it is entered."""
