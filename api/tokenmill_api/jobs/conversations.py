"""The items of conversations, stored once however many responses continue them.

A conversation is a tree of parts, each a list of items. It is one hash with a hash tag of its own,
since its turns may be in any pool. A response holds its last part, and a part lasts while it is
held or has a child. No script reaches both a job and its conversation, so a hold is taken before
its job is submitted, and a sweep releases it once the job has gone.
"""

import asyncio
import hashlib
import math
from typing import Any, NamedTuple, Self

from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.producer import Producer
from tokenmill.broker.store import Store, load_script
from tokenmill.jobs import pool_of
from tokenmill_api.dialects.responses import Place, place_of
from tokenmill_api.jobs.sweeping import keep_sweeping

_SCHEDULE = "conversations"
"""Stands in a pool's place in the key of the holds' schedule."""
_PARTS_PER_SCRIPT, _BYTES_PER_SCRIPT = 512, 2**20
_SWEEP_SECONDS, _SWEEP_LIMIT = 1, 64
# Longer than a submission or a deletion can take, with all its waits and retries.
_PENDING_MS = 120_000
_RETAKE_MS, _SOONEST_MS = 10_000, 250


class Hold(NamedTuple):
    """A job's claim on its part of a conversation, and so on all that comes before it."""

    job_id: str
    place: Place

    def encode(self) -> str:
        return f"{self.job_id} {self.place.conversation} {self.place.part}"

    @classmethod
    def decode(cls, entry: bytes) -> Self:
        job_id, conversation, part = entry.decode().split()
        return cls(job_id, Place(conversation, part))


class Turn(NamedTuple):
    """What a response adds to its conversation. The items are JSON arrays."""

    parent: str
    """The previous response's part, if it has one."""
    shared_items: bytes
    """Those of the previous response that are not in that part. Its branches share them."""
    own_items: bytes


class Conversations:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def hold(self, hold: Hold, turn: Turn, longest_seconds: float) -> bool:
        """False if the turn before has just gone. The job's submission follows.

        `longest_seconds` bounds the conversation's life while no front end is there to sweep.
        """
        conversation, part = hold.place.conversation, hold.place.part
        shared = hashlib.sha256(turn.parent.encode() + turn.shared_items).hexdigest()[:24]
        parts = (turn.parent, shared, turn.shared_items, part, turn.own_items)
        await self.review_soon(hold)
        longest_ms = math.ceil(longest_seconds * 1000) + _PENDING_MS
        return bool(await self._run("hold_turn", conversation, *parts, longest_ms))

    async def review_soon(self, hold: Hold) -> None:
        """Comes before a change to the job, in case this process does not live to follow it up."""
        await self._schedule(hold, _PENDING_MS)

    async def review_after(self, hold: Hold, seconds: float) -> None:
        await self._schedule(hold, math.ceil(seconds * 1000))

    async def release(self, hold: Hold) -> None:
        place = hold.place
        while await self._run("release_turn", place.conversation, place.part, _PARTS_PER_SCRIPT):
            pass
        await self._store.command("ZREM", pool_key(_SCHEDULE, Kind.HOLDS), hold.encode())

    async def read(self, place: Place, *, with_earlier: bool = True) -> list[bytes] | None:
        """The items of each part up to `place`, oldest first. None if they have gone."""
        parts: list[bytes] = []
        name, limit = place.part.encode(), _PARTS_PER_SCRIPT if with_earlier else 1
        while name and (with_earlier or not parts):
            page = await self._run("read_turns", place.conversation, name, limit, _BYTES_PER_SCRIPT)
            if page is None:
                return None
            name, found = page
            parts += found
        return parts[::-1]

    async def run(self) -> None:
        """Sweeps until it is cancelled."""
        await keep_sweeping("conversations", self.sweep, lambda: _SWEEP_SECONDS)

    async def sweep(self) -> None:
        """Releases the holds whose jobs have gone, or never got in."""
        while due := await self._run("take_holds", _SCHEDULE, _SWEEP_LIMIT, _RETAKE_MS):
            await asyncio.gather(*(self.review(Hold.decode(entry)) for entry in due))

    async def review(self, hold: Hold) -> None:
        """Releases the hold, or says when to look at it again. Its submission must be over."""
        # This front end may not serve the job's model.
        producer = Producer(self._store, pool_of(hold.job_id) or "")
        state, found = await producer.state(hold.job_id), await producer.load(hold.job_id)
        # Under an idempotency key, the job may come from another try, with a hold of its own.
        if not (state and found and place_of(found[2]) == hold.place):
            await self.release(hold)
        elif state.ended_ms is None:
            await self._schedule(hold, max(state.retention_ms, _SOONEST_MS))
        else:
            await self._schedule(hold, _SOONEST_MS, state.ended_ms + state.retention_ms)

    async def _schedule(self, hold: Hold, delay_ms: int, earliest_ms: int = 0) -> None:
        await self._run("schedule_hold", _SCHEDULE, hold.encode(), delay_ms, earliest_ms)

    async def _run(self, name: str, tag: str, *arguments: Any) -> Any:
        return await self._store.run(load_script(name, "tokenmill_api.jobs"), tag, *arguments)
