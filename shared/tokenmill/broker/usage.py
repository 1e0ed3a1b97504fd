"""What tenants have used, by model and day. usage.lua counts it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, timedelta

import msgspec

from tokenmill.broker.keys import LEDGER, Kind, pool_key
from tokenmill.broker.shards import list_shards
from tokenmill.broker.store import Store

_EPOCH = date(1970, 1, 1)
_NUM_FIGURES = 4


class UsageRow(msgspec.Struct, frozen=True):
    tenant: str
    model: str
    day: date
    """In UTC, on which the jobs ended."""
    requests: int
    prompt_tokens: int
    cached_tokens: int
    """Of the prompt tokens."""
    output_tokens: int


async def read_usage(
    store: Store, models: Mapping[str, str], tenant: str | None = None
) -> list[UsageRow]:
    """Of one tenant or of all, oldest first. `models` has the name for each pool."""
    places = {LEDGER: ""}
    for pool in models:
        places |= dict.fromkeys(await list_shards(store, pool), pool)
    sums = defaultdict[tuple[int, str, str], list[int]](lambda: [0] * _NUM_FIGURES)

    async def add(place: str) -> None:
        for name in [tenant] if tenant else await _users_of(store, place):
            fields = await store.read_hash(pool_key(place, Kind.USAGE, name))
            fields.pop("version", None)
            for field, count in fields.items():
                day, figure, *named = field.split()
                pool = named[0] if named else places[place]
                sums[int(day), name, models.get(pool, pool)][int(figure) - 1] += int(count)

    await asyncio.gather(*map(add, places))
    return [
        UsageRow(name, model, _EPOCH + timedelta(day), *figures)
        for (day, name, model), figures in sorted(sums.items())
    ]


async def read_users(store: Store, shards: Iterable[str]) -> set[str]:
    """The tenants of which a job has ever ended in these."""
    return set[str]().union(*await asyncio.gather(*(_users_of(store, each) for each in shards)))


async def _users_of(store: Store, place: str) -> list[str]:
    names = await store.command("ZRANGE", pool_key(place, Kind.USERS), 0, -1)
    return [name.decode() for name in names]
