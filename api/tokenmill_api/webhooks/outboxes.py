"""The webhook events that wait to be delivered, in every shard and in the ledger."""

import hashlib
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from tokenmill.broker.keys import LEDGER, Kind, pool_key
from tokenmill.broker.shards import list_shards
from tokenmill.broker.store import Store, StoreUnavailable, load_script

_SHORTEST_PAUSE_MS = 1000
_LONGEST_PAUSE_MS = 3600 * 1000
_OLDEST_MS = 72 * 3600 * 1000
_EVENTS_AT_ONCE = 32

_script = partial(load_script, package="tokenmill_api.webhooks")


@dataclass(frozen=True, slots=True)
class Notice:
    """An event, taken for one attempt."""

    outbox: str
    entry: bytes
    is_last_attempt: bool

    @property
    def id(self) -> str:
        """The same on every attempt."""
        return f"evt_{hashlib.sha256(self.entry).hexdigest()[:32]}"

    def body(self) -> bytes:
        _version, event_type, subject, at_ms = self.entry.decode().split()
        event = {"id": self.id, "object": "event", "created_at": int(at_ms) // 1000}
        return msgspec.json.encode(event | {"type": event_type, "data": {"id": subject}})


class Outboxes:
    def __init__(self, store: Store, pools: Iterable[str], tenants: Collection[str]) -> None:
        """`tenants` are those that have a webhook."""
        self._store = store
        self.pools = list(pools)
        self._tenants = tenants

    async def watch(self) -> set[str]:
        """Has the store keep these tenants' events, and returns the tenants with one due."""
        found = await self._run_everywhere("watch_outboxes", *self._tenants)
        return {tenant.decode() for tenants in found.values() for tenant in tenants}

    async def take(self, tenant: str) -> list[Notice]:
        """Each comes due again after a pause, unless it is removed."""
        limits = (_EVENTS_AT_ONCE, _SHORTEST_PAUSE_MS, _LONGEST_PAUSE_MS, _OLDEST_MS)
        found = await self._run_everywhere("take_events", tenant, *limits)
        return [
            Notice(pool_key(place, Kind.OUTBOX, tenant), entry, bool(is_last))
            for place, events in found.items()
            for entry, is_last in events
        ]

    async def remove(self, notice: Notice) -> None:
        await self._store.command("ZREM", notice.outbox, notice.entry)

    async def _run_everywhere(self, script: str, *arguments: object) -> dict[str, Any]:
        """A shard that is away keeps its events for later."""
        found = {LEDGER: await self._store.run(_script(script), LEDGER, *arguments)}
        for pool in self.pools:
            for shard in await list_shards(self._store, pool):
                with suppress(StoreUnavailable):
                    found[shard] = await self._store.run(_script(script), shard, *arguments)
        return found
