"""Pages through jobs, newest first, across tenants, models and shards."""

import asyncio
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tokenmill.broker.store import Store
from tokenmill.jobs import Status

# A script holds up every other client, so it looks at few jobs, and a page takes several.
_TENANTS_A_SCRIPT, _JOBS_A_SCRIPT = 8, 1024
_MOST_ROUNDS = 64


class Page(NamedTuple):
    ids: list[str]
    last_id: str | None
    """Where the next page starts. After a long search for a status, this job did not match."""
    has_more: bool


async def read_page(
    store: Store,
    shards: Sequence[str],
    tenants: Collection[str],
    *,
    status: Status | None,
    after: str | None,
    limit: int,
) -> Page:
    names, wanted = sorted(tenants), limit + 1

    async def search(shard: str, start: str) -> tuple[list[bytes], list[bytes]]:
        matches, stops = [], []
        for first in range(0, len(names), _TENANTS_A_SCRIPT):
            group = names[first : first + _TENANTS_A_SCRIPT]
            reach = _JOBS_A_SCRIPT // len(group) if status else wanted
            reply = await store.run("list_jobs", shard, start, status or "", wanted, reach, *group)
            matches += reply[0]
            stops += reply[1]
        return matches, stops

    ids: list[str] = []
    floor = after or ""
    for _ in range(_MOST_ROUNDS):
        found = await asyncio.gather(*(search(shard, floor) for shard in shards))
        # Below the newest job at which a search stopped, there may be jobs that it did not see.
        floor = max((stop.decode() for _, stops in found for stop in stops), default="")
        matches = (match.decode() for its_matches, _ in found for match in its_matches)
        ids += sorted((job_id for job_id in matches if job_id >= floor), reverse=True)
        if len(ids) > limit:
            return Page(ids[:limit], ids[limit - 1], True)
        if not floor:
            return Page(ids, ids[-1] if ids else None, False)
    return Page(ids, floor, True)
