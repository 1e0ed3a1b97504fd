"""Pages of jobs, against a plain sort of the same jobs."""

import random

import pytest

from tokenmill.broker.keys import Kind, pool_key
from tokenmill.jobs import Status
from tokenmill_api.jobs import listing

SHARDS = ["0123abcd", "0123abce"]
TENANTS = [f"tenant-{number}" for number in range(5)]
STATUSES = {Status.COMPLETED: 30, Status.QUEUED: 5, Status.FAILED: 1, None: 2}


@pytest.mark.parametrize("seed", range(3))
async def test_the_pages_hold_each_job_once_and_in_order(store, server, monkeypatch, seed):
    """A search is made short, so that it often ends with nothing found."""
    for name, value in {"_TENANTS_A_SCRIPT": 2, "_JOBS_A_SCRIPT": 6, "_MOST_ROUNDS": 2}.items():
        monkeypatch.setattr(listing, name, value)
    rng, jobs, client = random.Random(seed), [], server.client
    for number in range(200):
        shard, [tenant] = rng.choice(SHARDS), rng.choices(TENANTS, [20, 5, 1, 1, 0])
        [status] = rng.choices([*STATUSES], [*STATUSES.values()])
        jobs.append((job_id := f"job_{number:014x}{shard}{0:024x}", tenant, status))
        client.zadd(pool_key(shard, Kind.LISTING, tenant), {job_id: 0})
        if status:  # or its retention has ended, and the sweep is yet to come
            client.hset(pool_key(shard, Kind.JOB, job_id), "status", status)

    empty_pages = 0
    for status in (None, Status.QUEUED, Status.FAILED, Status.EXPIRED):
        for tenants in (TENANTS, TENANTS[:1], TENANTS[2:]):
            found, page, limit = [], listing.Page([], None, True), rng.randint(1, 20)
            while page.has_more:
                page = await listing.read_page(
                    store, SHARDS, tenants, status=status, after=page.last_id, limit=limit
                )
                assert len(page.ids) <= limit
                empty_pages += page.has_more and not page.ids
                found += page.ids
            assert found == [
                job_id
                for job_id, tenant, actual in reversed(jobs)
                if tenant in tenants and actual and status in (None, actual)
            ]
    assert empty_pages
