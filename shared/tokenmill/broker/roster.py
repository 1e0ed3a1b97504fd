"""The keys and models that an admin has changed in a running fleet. Every process follows them.

They are the fields of one hash: `key:<id>`, `tenant:<name>` and `model:<name>`, each a record, and
`revision`, which every change replaces.
"""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from tokenmill.broker.keys import LEDGER, Kind, ledger_key, pool_key
from tokenmill.broker.shards import list_shards
from tokenmill.broker.store import Store

ROSTER_VERSION = 1
FOLLOW_SECONDS = 0.5
"""Between two looks at the roster."""

_KEY = ledger_key(Kind.ROSTER)
_OF_JOBS = (Kind.DEADLINES, Kind.RETAINED)


class _Entry(msgspec.Struct, frozen=True, kw_only=True):
    version: int = ROSTER_VERSION
    at: float
    """When it was written, in seconds."""


_E = TypeVar("_E", bound=_Entry)


class StoredKey(_Entry, frozen=True, kw_only=True):
    id: str
    tenant: str
    digest: str
    """The key's SHA-256. A key is 256 random bits, so a slower hash would add nothing."""


class StoredModel(_Entry, frozen=True, kw_only=True):
    """It takes the place of any `--model` of the same name."""

    id: str
    """New each time that it is added, since a folder's files may have changed in between."""
    name: str
    pool: str
    source: str
    """A folder, or a repository at a commit. Empty for a removed model that only a flag names."""
    is_removed: bool = False

    @property
    def flag(self) -> str:
        """As a value of `--model`."""
        return f"{self.name}={self.source}"


class Offer(_Entry, frozen=True, kw_only=True):
    """The last time that a front end served a model."""

    name: str


@dataclass(frozen=True, slots=True)
class Roster:
    revision: str = ""
    keys: Mapping[str, StoredKey] = field(default_factory=dict)
    """By id."""
    tenants: frozenset[str] = frozenset()
    """All that were ever given a key, so that a server stays closed when the last is revoked."""
    models: Mapping[str, StoredModel] = field(default_factory=dict)
    """By name."""


async def read_roster(store: Store, known: Roster | None = None) -> Roster:
    """`known` itself if nothing has changed since, which takes one small read."""
    revision = await store.command("HGET", _KEY, "revision")
    if known and known.revision == (revision or b"").decode():
        return known
    fields = await store.read_hash(_KEY)
    return Roster(
        fields.get("revision", b"").decode(),
        _section(fields, "key", StoredKey),
        frozenset(_section(fields, "tenant", _Entry)),
        _section(fields, "model", StoredModel),
    )


async def put_key(store: Store, key: StoredKey) -> None:
    await _edit(store, {f"key:{key.id}": key, f"tenant:{key.tenant}": _Entry(at=key.at)})


async def delete_key(store: Store, key_id: str) -> None:
    await _edit(store, {f"key:{key_id}": None})


async def put_model(store: Store, model: StoredModel) -> None:
    await _edit(store, {f"model:{model.name}": model})


async def put_offers(store: Store, offers: Mapping[str, Offer]) -> None:
    """By pool."""
    await store.run("edit_roster", LEDGER, Kind.OFFERS, *_words(offers))


async def read_offers(store: Store) -> dict[str, Offer]:
    """Of every model that was ever served, by pool."""
    fields = await store.read_hash(ledger_key(Kind.OFFERS))
    return {pool: msgspec.json.decode(value, type=Offer) for pool, value in fields.items()}


async def holds_jobs(store: Store, pool: str) -> bool:
    """Whether a model has a job that is unfinished, or still within its retention."""
    for shard in await list_shards(store, pool):
        if await store.command("EXISTS", *(pool_key(shard, kind) for kind in _OF_JOBS)):
            return True
    return False


async def _edit(store: Store, entries: Mapping[str, _Entry | None]) -> None:
    # Random, because a counter repeats when the store loses its last writes.
    revision = secrets.token_hex(8)
    await store.run("edit_roster", LEDGER, Kind.ROSTER, *_words(entries), "revision", revision)


def _words(entries: Mapping[str, _Entry | None]) -> Iterator[str | bytes]:
    for name, entry in entries.items():
        yield name
        yield msgspec.json.encode(entry) if entry else ""


def _section(fields: Mapping[str, bytes], section: str, kind: type[_E]) -> dict[str, _E]:
    return {
        name.removeprefix(f"{section}:"): msgspec.json.decode(value, type=kind)
        for name, value in fields.items()
        if name.startswith(f"{section}:")
    }
