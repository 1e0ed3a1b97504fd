"""What a worker writes, when, and in which shard it claims."""

import asyncio

import pytest

from tests.shared.broker.conftest import POOL, Broker
from tests.worker.serving.test_room import IdleEngine, lease_for, new_job
from tokenmill.broker.consumer import Room, Waiting
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.producer import Terms
from tokenmill.events import Ended, Finished, Logprobs, Prefilled, Token
from tokenmill.jobs import Lane, Status
from tokenmill_worker.serving.claim_order import ClaimOrder, ShardDemand
from tokenmill_worker.serving.compute_thread import EngineLoop
from tokenmill_worker.serving.held_jobs import HeldJobs
from tokenmill_worker.serving.observer import Observer
from tokenmill_worker.serving.pacing import Urgency, urgency_of, window_seconds
from tokenmill_worker.serving.room import no_room

TOKEN = Token(0, 1, " word")


@pytest.mark.parametrize(
    ("is_heard", "first", "later"),
    [(True, Urgency.NOW, Urgency.WINDOW), (False, Urgency.NEXT, Urgency.HEARTBEAT)],
)
def test_tokens_in_the_middle_of_a_job_wait_the_longest(is_heard, first, later):
    lease = lease_for(new_job(max_tokens=99))
    lease.is_heard, urgencies = is_heard, []
    for event in (TOKEN, TOKEN, Ended(Status.COMPLETED)):
        lease.record(event)
        urgencies.append(urgency_of(lease))
        lease.confirm(lease.to_write())
    assert urgencies == [first, later, Urgency.SOON]
    assert window_seconds(1) <= 0.001 and window_seconds(10**6) == 0.125


async def hold(broker, jobs, of_release_1=False):
    for job in jobs:
        await broker.producer.submit(job, Terms())
        if of_release_1:
            await broker.store.command("HDEL", pool_key(POOL, Kind.JOB, job.id), "log_format")
    consumer, loop = broker.worker().consumer, EngineLoop(IdleEngine())
    held = HeldJobs(consumer, loop, Observer("a", None), asyncio.Event().set)
    held.apply([], await consumer.exchange([], [Room(999, 10**6) for _ in Lane]))
    return consumer, held


@pytest.mark.parametrize(("of_release_1", "length"), [(False, 12_000), (True, 2000)])
async def test_what_was_computed_through_an_outage_is_written_in_pieces(
    store, of_release_1, length
):
    broker, jobs = Broker(store), [new_job(max_tokens=length) for _ in range(8)]
    consumer, held = await hold(broker, jobs, of_release_1)
    events = [Prefilled(0, 0, weights="w"), *[TOKEN] * length, Finished(0, "length")]
    for lease in held.leases_in(POOL):
        lease.max_model_len = None
        held.record([(lease, event) for event in (*events, Ended(Status.COMPLETED))])
    while writes := held.writes():
        written = [event for write in writes for event in write.events]
        assert sum(map(len, written)) <= 2**20 and (len(written) <= 4096 or not of_release_1)
        reply = await consumer.exchange(writes, no_room())
        state = await broker.producer.state(writes[0].job_id)
        assert state.generated_tokens == min(state.length - 1, length)
        if len(writes) > 1:  # as if the reply to every other exchange were lost
            await consumer.exchange(writes, no_room())
        held.apply(writes, reply)
    for job in jobs:
        assert (await broker.log(job.id))[:-1] == events
        assert await broker.status(job.id) is Status.COMPLETED


async def test_a_scoring_job_does_not_keep_a_stream_out_of_an_exchange(store):
    _, held = await hold(Broker(store), [new_job() for _ in range(8)])
    *scoring, stream = held.leases_in(POOL)
    scores = Prefilled(0, 0, [Logprobs(-1.0, 1, [1] * 20, [-1.0] * 20)] * 3000)
    held.record([*((lease, scores) for lease in scoring for _ in range(3)), (stream, TOKEN)])
    assert [len(write.events) for write in held.writes()] == [1, 1, 1, 0, 0, 0, 0, 1]


async def test_a_heartbeat_makes_up_for_brief_writes(store, server):
    consumer, held = await hold(Broker(store), [job := new_job(max_tokens=99)])
    [lease], key, briefs = held.leases_in(POOL), pool_key(POOL, Kind.JOB, job.id), []
    for event in (Prefilled(0, 0), TOKEN, TOKEN, TOKEN):
        lease.is_heard = True
        held.record([(lease, event)])
        writes = held.writes(POOL, Urgency.WINDOW)
        held.apply(writes, await consumer.exchange(writes, no_room()))
        briefs.append(writes[0].is_brief)
    assert briefs == [False, False, True, True]
    await consumer.exchange(held.writes(), no_room(), reconcile=True)
    assert server.client.hmget(key, "counted_tokens", "context_tokens") == ["3", "14"]


def next_shard(num_workers=1, home="a", **demands):
    order = ClaimOrder()
    order.demands, order.num_workers = demands, num_workers
    return order.next_shard(lambda: {home: 5}, now=100)


def waiting(priority=0, seconds=1.0, claimed_at=99.0):
    return ShardDemand(Waiting(priority, seconds), claimed_at=claimed_at)


def test_the_most_urgent_lane_goes_first_and_then_shards_take_turns():
    assert next_shard(a=ShardDemand(), b=ShardDemand()) is None
    assert next_shard(a=waiting(2, claimed_at=0), b=waiting(1)) == "b"
    assert next_shard(a=waiting(2), b=ShardDemand(is_woken=True)) == "b"
    assert next_shard(a=waiting(claimed_at=99.5), b=waiting()) == "b"


def test_among_equals_the_tenant_that_has_had_less_goes_first():
    order = ClaimOrder()
    order.demands = {name: ShardDemand(Waiting(0, 1, name)) for name in "ab"}
    order.served.update(a=500, b=400)
    assert order.next_shard(dict, now=100) == "b"


def test_in_a_large_fleet_a_worker_stays_with_one_shard_unless_another_is_neglected():
    assert next_shard(100, a=waiting(claimed_at=99.5), b=waiting()) == "a"
    assert next_shard(100, a=waiting(), b=waiting(seconds=4)) == "b"
    assert next_shard(100, a=waiting(), b=waiting(claimed_at=40)) == "b"
