"""Writes, fences and attempts."""

import asyncio
import random

import pytest

from tests.shared.broker.conftest import COMPLETED, POOL, holding, new_job, tokens
from tokenmill.broker.consumer import Write
from tokenmill.broker.fleet import read_pool
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.producer import Terms
from tokenmill.broker.store import StoreFull
from tokenmill.events import Ended
from tokenmill.jobs import Lane, Status


async def lose_worker(broker, name, *, logging=0, begins=True):
    """A worker claims all it can, logs some tokens of each job and dies."""
    worker = broker.worker(name)
    claims = await worker.claim(8)
    for claim in claims:
        if begins:
            await worker.consumer.begin_last_attempt(claim.job_id, claim.lease)
        await worker.write(claim, len(claim.entries), len(claim.entries) + logging)
    await broker.store.command("ZADD", pool_key(POOL, Kind.HEARTBEATS), 1, name)
    await broker.producer.sweep()
    return claims


async def test_a_job_comes_out_as_it_went_in(broker):
    job = new_job(seed=2**64 - 1, tenant="a b:{c}", cache_salt="雪\x00")
    await broker.producer.submit(job, Terms(url="/v1/x", view=b"\xff"))
    [claim] = await broker.worker().claim()
    assert claim.read() == (job, [])
    assert await broker.producer.load(job.id) == ("/v1/x", job, b"\xff")


async def test_submitting_twice_queues_once(broker):
    job = new_job()
    assert [await broker.producer.submit(job, Terms()) for _ in "12"] == [True, False]
    assert len(await broker.worker().claim(8)) == 1


async def test_a_repeated_write_adds_only_what_is_new(broker):
    job_id, worker = await broker.submit(), broker.worker()
    [claim] = await worker.claim()
    for start, stop in [(0, 2), (0, 2), (0, 3), (3, 4)]:
        assert await worker.write(claim, start, stop, text='"\\\x00\u2028雪')
    assert await broker.log(job_id) == tokens(0, 4, '"\\\x00\u2028雪')


async def test_a_gap_is_refused_and_the_job_goes_on_from_its_log(broker):
    await broker.submit()
    worker = broker.worker()
    [claim] = await worker.claim()
    await worker.write(claim, 0, 2)
    assert not await worker.write(claim, 3, 5)
    [again] = await worker.claim()
    assert again.read()[1] == tokens(0, 2)


async def test_a_thawed_worker_can_neither_write_nor_end(broker):
    job_id, frozen = await broker.submit(), broker.worker("frozen", lease_seconds=0.05)
    [stale] = await frozen.claim()
    await frozen.write(stale, 0, 2)
    await asyncio.sleep(0.06)
    heir = broker.worker("heir")
    [claim] = await heir.claim()
    assert claim.failed_over and claim.lease != stale.lease

    assert not await frozen.write(stale, 2, 9, ending=COMPLETED, text="stale")
    assert await frozen.claim(leaving=True) == []
    assert await heir.write(claim, 2, 3)
    assert await broker.log(job_id) == tokens(0, 3)
    assert (await broker.producer.state(job_id)).attempts == 2


async def test_a_claim_whose_reply_was_lost_is_found_again(broker):
    job_id, worker = await broker.submit(), broker.worker()
    await worker.claim()
    assert await worker.claim() == []
    [claim] = await worker.claim(reconcile=True)
    assert claim.job_id == job_id
    assert (await broker.producer.state(job_id)).attempts == 1


async def test_leaving_spends_no_attempt(broker):
    job_id = await broker.submit(max_attempts=2)
    for name in "abcde":
        worker = broker.worker(name)
        [claim] = await worker.claim()
        assert not claim.is_suspect
        await worker.claim(leaving=True)
    state = await broker.producer.state(job_id)
    assert (state.status, state.attempts) == (Status.QUEUED, 1)


async def test_only_attempts_without_a_token_count(broker):
    job_id = await broker.submit(max_attempts=2)
    for name in "abcde":
        await lose_worker(broker, name, logging=1)
    assert await broker.status(job_id) is Status.QUEUED
    await lose_worker(broker, "f")
    [last] = await lose_worker(broker, "g")
    assert last.is_suspect
    assert (await broker.log(job_id))[-1].code == "attempts_exhausted"


async def test_a_suspect_is_claimed_alone_and_blamed_only_once_it_has_begun(broker):
    suspect = await broker.submit(max_attempts=2)
    await lose_worker(broker, "a")
    await broker.submit()
    [claim] = await lose_worker(broker, "b", begins=False)
    assert (claim.job_id, claim.is_suspect) == (suspect, True)
    assert await broker.status(suspect) is Status.QUEUED
    await lose_worker(broker, "c")
    assert await broker.status(suspect) is Status.FAILED


async def test_the_faults_of_sick_workers_leave_a_job_its_last_attempt(broker):
    job_id = await broker.submit(max_attempts=2)
    for name in "abc":
        [claim] = await broker.worker(name).claim()
        await broker.worker(name).claim(0, writes=[holding(claim, hands_back=True, cause="fault")])
    await lose_worker(broker, "d", begins=False)
    assert await broker.status(job_id) is Status.QUEUED


async def test_a_long_log_is_read_in_pages_and_not_with_its_claim(broker):
    job_id = await broker.submit()
    await lose_worker(broker, "a", logging=3000)
    worker = broker.worker("b")
    [claim] = await worker.claim()
    assert (claim.entries, claim.log_length) == ([], 3000)
    assert await worker.consumer.read_log(job_id) == tokens(0, 3000)
    await worker.write(claim, 3000, 3000, ending=COMPLETED)
    [ended] = (await broker.producer.collect([job_id], 1)).ended
    assert ended.events == await broker.log(job_id)


async def test_a_begun_job_goes_only_to_the_same_weights(broker):
    job_id = await broker.submit()
    assert await broker.worker("x", fingerprint="other").claim() == []
    await lose_worker(broker, "a", logging=1)
    assert await broker.worker("y", weights="other").claim() == []
    assert [claim.job_id for claim in await broker.worker("z").claim()] == [job_id]


async def test_one_broken_log_spares_the_other_writes(broker):
    broken, sound = await broker.submit(), await broker.submit()
    worker = broker.worker()
    claims = await worker.claim(2)
    await broker.store.command("SET", pool_key(POOL, Kind.LOG, broken), "not a stream")
    await worker.claim(
        writes=[Write(c.job_id, c.lease, 0, ['["t",0,0,"t"]'], 1, 0) for c in claims]
    )
    assert await broker.status(broken) is Status.FAILED
    assert await broker.log(sound) == tokens(0, 1)


async def test_a_full_store_refuses_new_work_and_finishes_the_old(broker, server):
    running, queued = await broker.submit(), await broker.submit()
    worker = broker.worker()
    server.client.config_set("maxmemory", 1)
    with pytest.raises(StoreFull):
        await broker.submit()
    [claim] = await worker.claim()
    await worker.write(claim, 0, 3, ending=COMPLETED)
    await broker.producer.cancel(queued)
    await broker.producer.sweep()
    assert [await broker.status(each) for each in (running, queued)] == ["completed", "cancelled"]
    assert len(await broker.log(running)) == 4


@pytest.mark.parametrize("seed", range(3))
async def test_any_order_of_faults_leaves_exact_logs(broker, seed):
    """Stale and repeated writes, lost workers and cancels, in a random order."""
    rng = random.Random(seed)
    job_ids = [await broker.submit(lane=rng.choice(list(Lane)), max_attempts=99) for _ in range(12)]
    tenures = []
    while any(lane.unfinished for lane in (await read_pool(broker.store, POOL)).lanes):
        name, roll = rng.choice("abc"), rng.random()
        if roll < 0.2:
            claims = await broker.worker(name).claim(2, reconcile=rng.random() < 0.3)
            tenures += [[name, claim, len(claim.entries)] for claim in claims]
        elif roll < 0.25:
            await broker.store.command("ZADD", pool_key(POOL, Kind.HEARTBEATS), "XX", 1, name)
        elif roll < 0.26:
            await broker.producer.cancel(rng.choice(job_ids))
        elif tenures:
            name, claim, done = tenure = rng.choice(tenures)
            stop = min(done + 3, 9)
            ending = COMPLETED if stop == 9 else None
            is_held = await broker.worker(name).write(claim, done, stop, ending=ending)
            if rng.random() < 0.7:  # otherwise the reply is lost
                tenure[2] = stop
                if not is_held:
                    tenures.remove(tenure)
    for job_id in job_ids:
        *logged, ending = await broker.log(job_id)
        assert isinstance(ending, Ended)
        assert logged == tokens(0, 9 if ending.status is Status.COMPLETED else len(logged))
