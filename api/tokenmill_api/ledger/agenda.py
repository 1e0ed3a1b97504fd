"""What is to be done and when. It is kept in the ledger, so rq's store holds nothing that lasts."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from tokenmill.broker.store import Store
from tokenmill_api.ledger.scripts import run_script

LEASE_SECONDS = 4
"""A chore whose process is silent for this long is handed out again."""
_LEASE_MS = LEASE_SECONDS * 1000


class Chore(StrEnum):
    VALIDATE = "validate"
    """Reads a batch's file through, and keeps a clean copy of its rows."""
    FEED = "feed"
    """Takes a batch's ended rows out of the queues, and puts the next ones in."""
    ASSEMBLE = "assemble"
    """Writes a batch's output and error files, and ends it."""
    EXPIRE = "expire"
    """Removes the record of a file or a batch."""
    DISCARD = "discard"
    """Deletes a path from storage."""
    DELIVER = "deliver"
    """Sends a tenant's webhook events."""


class LeaseLost(Exception):
    """The chore is another's now, or its process is stopping."""


@dataclass(slots=True, eq=False)
class ChoreLease:
    """Gives its holder one turn at a chore."""

    chore: Chore
    subject: str
    lease: str
    is_over: bool = False

    def check(self) -> None:
        """Cuts long work short. It only saves effort: the fence is in the store."""
        if self.is_over:
            raise LeaseLost


class Agenda:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def add(self, chore: Chore, subject: str, delay_seconds: float = 0) -> None:
        """Does nothing if it is on the agenda already."""
        await run_script(self._store, "add_chore", chore, subject, round(delay_seconds * 1000))

    async def take(self, room: Mapping[Chore, int]) -> tuple[list[ChoreLease], float]:
        """Leases what is due and has room. Also returns the seconds until more is due."""
        lease = _new_lease()
        wanted = [each for chore, count in room.items() if count > 0 for each in (chore, count)]
        taken, next_ms = await run_script(self._store, "take_chores", lease, _LEASE_MS, *wanted)
        turns = [
            ChoreLease(Chore(chore.decode()), subject.decode(), lease) for chore, subject in taken
        ]
        return turns, next_ms / 1000

    async def begin(self, offered: ChoreLease) -> ChoreLease | None:
        """Swaps the lease for a new one, so that of two runs of one offer only the first begins."""
        turn = ChoreLease(offered.chore, offered.subject, _new_lease())
        return turn if await self._hold(offered, turn.lease) else None

    async def renew(self, turn: ChoreLease) -> bool:
        return await self._hold(turn, turn.lease)

    async def release(self, turn: ChoreLease, again_in_seconds: float | None) -> None:
        """None strikes the chore off."""
        delay = () if again_in_seconds is None else (round(again_in_seconds * 1000),)
        await run_script(self._store, "release_chore", turn.chore, turn.subject, turn.lease, *delay)

    async def _hold(self, turn: ChoreLease, lease: str) -> bool:
        arguments = (turn.chore, turn.subject, turn.lease, lease, _LEASE_MS)
        return bool(await run_script(self._store, "hold_chore", *arguments))


def _new_lease() -> str:
    return secrets.token_hex(8)
