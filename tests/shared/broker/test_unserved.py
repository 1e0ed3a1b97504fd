"""Jobs that no live worker can run: what is said of them, and how long they wait."""

import pytest

from tests.shared.broker.conftest import POOL, ids
from tests.support.unserved import wait_longer
from tokenmill.broker.fleet import read_pool
from tokenmill.jobs import Lane, Status

DAY = 24 * 3600


async def unserved(broker):
    await broker.producer.sweep()
    return [(line.code, line.jobs) for line in (await read_pool(broker.store, POOL)).unserved]


async def status_after(seconds, broker, server, job_id):
    await broker.producer.sweep()
    wait_longer(server, POOL, seconds)
    await broker.producer.sweep()
    return await broker.status(job_id)


@pytest.mark.parametrize(
    ("job", "worker", "code", "patience"),
    [
        ({}, {"fingerprint": "other"}, "model_changed", 45),
        ({"lane": Lane.BACKGROUND}, {"fingerprint": "other"}, "model_changed", 600),
        ({"plugins": ["dry"]}, {}, "processor_missing", 600),
        ({"prompt": [1] * 1000}, {}, "context_length_exceeded", 45),
    ],
)
async def test_the_cause_is_given_at_once_and_the_job_fails_with_it_later(
    broker, server, job, worker, code, patience
):
    job_id = await broker.submit(**job)
    assert await (await broker.join("w", **worker)).claim() == []
    assert await unserved(broker) == [(code, 1)]
    assert await status_after(patience - 15, broker, server, job_id) is Status.QUEUED
    assert await status_after(15, broker, server, job_id) is Status.FAILED
    assert (await broker.log(job_id))[-1].code == code
    assert await unserved(broker) == []


async def test_a_job_whose_weights_have_gone_fails_only_once_others_are_all_that_is_left(
    broker, server
):
    old, begun = await broker.join("old"), await broker.submit(lane=Lane.BACKGROUND)
    await old.begin()
    await old.claim(leaving=True)
    fresh = await broker.submit(lane=Lane.BACKGROUND)
    assert await status_after(DAY, broker, server, begun) is Status.QUEUED
    await broker.join("new", weights="new")
    assert await status_after(45, broker, server, begun) is Status.FAILED
    assert "fp_w" in (await broker.log(begun))[-1].message
    assert await broker.status(fresh) is Status.QUEUED


@pytest.mark.parametrize("lane", [Lane.INTERACTIVE, Lane.BATCH])
async def test_a_job_that_has_grown_past_all_waits_long_for_a_larger_worker(broker, server, lane):
    large, job_id = await broker.join("large"), await broker.submit(lane=lane)
    await large.write(await large.begin(), 1, 200, context_tokens=203)
    await large.claim(leaving=True)
    assert await (await broker.join("small", context=100)).claim() == []
    assert await status_after(500, broker, server, job_id) is Status.QUEUED
    assert await status_after(100, broker, server, job_id) is Status.FAILED
    assert (await broker.log(job_id))[-1].code == "context_length_exceeded"


async def test_a_polled_job_waits_for_its_plugin_and_calls_for_no_more_workers(broker, server):
    job_ids = [await broker.submit(lane=Lane.BATCH, plugins=["dry"]) for _ in range(5)]
    await broker.submit(lane=Lane.BATCH)
    await broker.join("plain")
    assert await status_after(DAY, broker, server, job_ids[0]) is Status.QUEUED
    state = await read_pool(broker.store, POOL)
    assert (state.lanes[-1].waiting, state.backlog[-1].waiting) == (6, 1)
    equipped = await broker.join("equipped", plugins=["dry"])
    assert await unserved(broker) == []
    assert ids(await equipped.claim(5)) == job_ids


async def test_a_busy_worker_that_can_run_a_job_is_waited_for(broker, server):
    job_id = await broker.submit(prompt=[1] * 3000)
    await broker.join("large", context=8000)
    await (await broker.join("small")).claim()
    assert await status_after(DAY, broker, server, job_id) is Status.QUEUED
    assert await unserved(broker) == []
