"""Which job a worker gets next, and what happens to jobs as time passes."""

import asyncio
import re
from importlib.resources import files

import pytest

from tests.shared.broker.conftest import COMPLETED, POOL, ids, new_job
from tokenmill.broker.consumer import Room
from tokenmill.broker.fleet import read_pool
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.producer import Refused, Terms
from tokenmill.jobs import Lane, Status


async def test_lanes_go_in_order_and_each_by_age(broker):
    submitted = {lane: [await broker.submit(lane=lane) for _ in "12"] for lane in reversed(Lane)}
    claims = await broker.worker().claim(8)
    assert ids(claims) == [job_id for lane in Lane for job_id in submitted[lane]]
    assert [claim.priority for claim in claims] == [0, 0, 1, 1, 2, 2]


async def test_an_endless_interactive_backlog_starves_no_lane(broker):
    lower = {await broker.submit(lane=lane) for lane in (Lane.BACKGROUND, Lane.BATCH)}
    for _ in range(30):
        await broker.submit()
    claims = [(await broker.worker().claim())[0] for _ in range(20)]
    promoted = [claim for claim in claims if claim.job_id in lower]
    assert [claim.priority for claim in promoted] == [0, 0]
    assert not lower & set(ids(claims[:8]))


async def test_a_lane_that_the_worker_runs_is_not_promoted(broker):
    batch = await broker.submit(lane=Lane.BATCH)
    for _ in range(30):
        await broker.submit()
    room = [Room(30, 10_000), Room(30, 10_000), Room(0, 0, in_use=True)]
    reply = await broker.worker().consumer.exchange([], room)
    assert len(reply.claims) == 30 and batch not in ids(reply.claims)


async def test_tenants_take_turns(broker):
    backlog = [await broker.submit(tenant="bulk") for _ in range(10)]
    few = [await broker.submit(tenant="small") for _ in range(2)]
    assert ids(await broker.worker().claim(5)) == [
        backlog[0],
        few[0],
        backlog[1],
        few[1],
        backlog[2],
    ]


async def test_a_worker_claims_only_what_fits_and_skips_nothing(broker):
    first, large, small = [await broker.submit(prompt=[1] * n) for n in (400, 700, 1)]
    assert ids(await broker.worker("a").claim(8)) == [first]
    assert ids(await broker.worker("b").claim(8)) == [large, small]


async def test_a_worker_that_was_woken_but_has_filled_up_elsewhere_wakes_another(broker, server):
    full, idle = await broker.join("full"), await broker.join("idle")
    with server.client.pubsub() as wakes:
        wakes.ssubscribe(full.consumer.wake_channel, idle.consumer.wake_channel)
        await idle.claim(1, reluctance=0.1)
        await full.claim(1)
        await broker.submit()
        await full.claim(0, peeks=True, was_woken=True)
        woken = [wakes.get_message(timeout=5)["channel"] for _ in range(4)][2:]
    assert woken == [full.consumer.wake_channel, idle.consumer.wake_channel]


async def test_an_empty_worker_claims_a_job_whose_reply_may_not_fit(broker):
    job_id = await broker.submit(prompt=[1] * 995)
    assert ids(await broker.worker().claim(8)) == [job_id]


async def test_one_exchange_clears_a_bounded_number_of_overdue_jobs(broker):
    jobs = [(new_job(), Terms(deadline_seconds=0.001)) for _ in range(300)]
    await broker.producer.submit_many(jobs)
    await asyncio.sleep(0.01)
    await broker.worker().claim()
    assert 100 < (await read_pool(broker.store, POOL)).lanes[0].unfinished < 300


async def test_a_lane_has_a_limit_of_its_own(broker):
    await broker.submit(max_queued=1)
    with pytest.raises(Refused, match="queue_full"):
        await broker.submit(max_queued=1)
    await broker.submit(lane=Lane.BATCH, max_queued=1)


async def test_the_streams_length_counts_unfinished_jobs(broker):
    worker = broker.worker()
    *_, cancelled = [await broker.submit() for _ in range(4)]
    done, _ = await worker.claim(2)
    await worker.write(done, 0, 1, ending=COMPLETED)
    await broker.producer.cancel(cancelled)
    interactive = (await read_pool(broker.store, POOL)).lanes[0]
    assert (interactive.unfinished, interactive.waiting) == (2, 1)


async def test_an_ended_job_stays_as_it_ended(broker):
    job_id, worker = await broker.submit(), broker.worker()
    [claim] = await worker.claim()
    await broker.producer.cancel(job_id)
    await broker.producer.cancel(job_id)
    assert not await worker.write(claim, 0, 1, ending=COMPLETED)
    assert [event.status for event in await broker.log(job_id)] == [Status.CANCELLED]


async def test_deadlines_hold_with_and_without_a_worker(broker):
    unswept = await broker.submit(deadline_seconds=0.001)
    await asyncio.sleep(0.01)
    assert await broker.worker().claim() == []
    swept = await broker.submit(deadline_seconds=0.001)
    await asyncio.sleep(0.01)
    await broker.producer.sweep()
    assert [await broker.status(each) for each in (unswept, swept)] == [Status.EXPIRED] * 2


async def test_an_evicted_job_blocks_nobody(broker, server):
    running, waiting, sound = [await broker.submit() for _ in range(3)]
    worker = broker.worker()
    await worker.claim()
    server.client.delete(*(pool_key(POOL, Kind.JOB, each) for each in (running, waiting)))
    assert ids(await worker.claim(8, reconcile=True)) == [sound]


def test_the_scripts_use_only_the_declared_keys():
    scripts = [
        path for package in ("tokenmill", "tokenmill_api") for path in files(package).rglob("*.lua")
    ]
    used = {kind for path in scripts for kind in re.findall(r"key\('([^']+)'", path.read_text())}
    assert used == set(Kind)
