"""What the sweep forgets once a job's retention has ended."""

import pytest

from tests.shared.broker.conftest import POOL, new_job
from tokenmill.broker.idempotency import find_job_id, reserve_job_id
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.producer import Terms

KEY = "tokenmill:idempotency:key"


@pytest.mark.parametrize("fate", ["expired", "about to expire", "submitted anew"])
async def test_a_key_and_a_listing_outlast_retention_only_for_a_job_submitted_anew(broker, fate):
    """Redis 7.0 expires keys by a script's start, so a job that is due may still exist in it."""
    store, producer, job = broker.store, broker.producer, new_job()
    await reserve_job_id(store, KEY, "digest", job.id, 60)
    await producer.submit(job, terms := Terms(idempotency_key=KEY))
    await producer.cancel(job.id)
    retained = pool_key(POOL, Kind.RETAINED)
    [entry] = await store.command("ZRANGE", retained, 0, -1)
    await store.command("ZADD", retained, 1, entry)
    if fate != "about to expire":
        await store.command("DEL", *(pool_key(POOL, it, job.id) for it in (Kind.JOB, Kind.LOG)))
    if is_anew := fate == "submitted anew":
        assert await producer.submit(job, terms)
    await producer.sweep()
    assert await find_job_id(store, KEY, "digest") == (job.id if is_anew else None)
    assert await producer.list_ids(job.tenant, before=None, limit=9) == [job.id] * is_anew
