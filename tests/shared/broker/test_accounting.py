"""Usage, counts and log lines, for every way in which a job can end."""

import asyncio
import logging
from datetime import UTC, datetime

import pytest

from tests.shared.broker.conftest import COMPLETED, POOL, holding
from tokenmill.broker.fleet import read_pool
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.usage import read_usage
from tokenmill.jobs import Lane, Status


async def used(broker, tenant=None):
    """Summed over days, since a test may run through midnight."""
    rows = await read_usage(broker.store, {POOL: "house"}, tenant)
    assert all(row.model == "house" for row in rows)
    assert all(0 <= (datetime.now(UTC).date() - row.day).days <= 1 for row in rows)
    names = "requests", "prompt_tokens", "cached_tokens", "output_tokens"
    return tuple(sum(getattr(row, name) for row in rows) for name in names)


async def test_a_job_counts_once_at_its_end_through_repeats_and_a_failover(broker):
    await broker.submit(prompt=range(40), tenant="acme")
    first, second = broker.worker("a"), broker.worker("b")
    [lost] = await first.claim()
    await first.write(lost, 0, 3, cached_tokens=32)
    await first.claim(0, leaving=True, lost=True)
    assert await used(broker) == (0, 0, 0, 0)

    [claim] = await second.claim()
    for _ in range(2):
        await second.write(claim, 3, 7, ending=COMPLETED)
    await first.write(lost, 3, 9, ending=COMPLETED, cached_tokens=39)
    await broker.producer.cancel(claim.job_id)
    await broker.producer.delete(claim.job_id)
    assert await used(broker) == await used(broker, "acme") == (1, 40, 32, 7)
    assert await used(broker, "other") == (0, 0, 0, 0)
    state = await read_pool(broker.store, POOL)
    assert (state.endings, state.lost_workers) == ({Status.COMPLETED: 1}, 1)


@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize("status", [Status.CANCELLED, Status.EXPIRED, Status.FAILED])
async def test_an_ending_without_a_worker_is_counted_and_logged_once(
    broker, server, caplog, status, has_begun
):
    caplog.set_level(logging.INFO, "tokenmill")
    job_id, worker = await broker.submit(tenant="acme", max_attempts=2), broker.worker()
    if has_begun:
        claim = await worker.begin()
        await worker.claim(0, writes=[holding(claim, 1, hands_back=True)])
    if status is Status.CANCELLED:
        await broker.producer.cancel(job_id)
    elif status is Status.EXPIRED:
        server.client.zadd(pool_key(POOL, Kind.DEADLINES), {job_id: 1})
    else:
        while await worker.claim():
            await worker.consumer.begin_last_attempt(
                job_id, server.client.hget(pool_key(POOL, Kind.JOB, job_id), "lease")
            )
            await worker.claim(0, leaving=True, lost=True)
    await asyncio.gather(broker.producer.sweep(), broker.producer.sweep())

    assert await broker.status(job_id) is status
    assert await used(broker) == ((1, 2, 0, 1) if has_begun else (1, 0, 0, 0))
    assert (await read_pool(broker.store, POOL)).endings == {status: 1}
    [line] = [record for record in caplog.records if job_id in record.getMessage()]
    assert (line.fields["status"], line.fields["tenant"]) == (status, "acme")
    assert line.fields["error"] == ("attempts_exhausted" if status is Status.FAILED else None)
    assert not server.client.exists(pool_key(POOL, Kind.ENDINGS))


async def test_the_prompt_of_a_job_of_release_1_is_counted_from_its_record(broker, server):
    job_id = await broker.submit(prompt=range(17))
    server.client.hdel(pool_key(POOL, Kind.JOB, job_id), "prompt_tokens")
    worker = broker.worker()
    await worker.write(await worker.begin(), 1, 2, ending=COMPLETED)
    assert await used(broker) == (1, 17, 0, 2)


async def test_a_batch_row_is_left_to_the_ledger(broker):
    await broker.submit(lane=Lane.BATCH)
    worker = broker.worker()
    await worker.write(await worker.begin(), 1, 2, ending=COMPLETED)
    assert await used(broker) == (0, 0, 0, 0)
    assert (await read_pool(broker.store, POOL)).endings == {Status.COMPLETED: 1}
