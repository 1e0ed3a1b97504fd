"""A lease's states, and the room rule against the real claiming script."""

import asyncio
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.shared.broker.conftest import POOL, Broker
from tokenmill.broker.consumer import Room
from tokenmill.broker.footprint import Footprint
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.producer import Producer, Terms
from tokenmill.events import Ended, Finished, Prefilled, Token
from tokenmill.jobs import Job, Lane, Status, new_job_id
from tokenmill.params import NO_SAMPLING, PoolingParams, SamplingParams
from tokenmill_worker.interface import Capacity
from tokenmill_worker.serving.compute_thread import EngineLoop
from tokenmill_worker.serving.held_jobs import HeldJobs
from tokenmill_worker.serving.leases import JobLease, LeaseState
from tokenmill_worker.serving.observer import Observer
from tokenmill_worker.serving.room import credit_sharing, free_room, least_tokens

CAPACITY = Capacity(sequences=8, tokens=1000)  # as the workers of `Broker` have it


class IdleEngine:
    capacity = CAPACITY


def new_job(length=10, n=1, max_tokens=10):
    params = SamplingParams(max_tokens=max_tokens, seed=0, n=n)
    return Job(id=new_job_id(POOL), prompts=[[1] * length], params=params, fingerprint="f")


def lease_for(job, state=LeaseState.RUNNING):
    return JobLease(job, "lease", 0, Footprint.of(job), state)


@pytest.mark.parametrize(("lane", "most"), [(Lane.INTERACTIVE, 8), (Lane.BACKGROUND, 2)])
def test_large_embedding_requests_leave_room_for_a_query(lane, most):
    job = Job(
        id="a", prompts=[[1] * 50] * 999, params=NO_SAMPLING, pooling=PoolingParams(), lane=lane
    )
    nearly, full = (free_room([lease_for(job)] * count, CAPACITY)[0] for count in (most - 1, most))
    assert nearly.sequences > 0 == full.sequences
    assert nearly.tokens >= 50


@given(st.lists(st.sampled_from(LeaseState), min_size=1))
def test_a_lease_never_goes_back(states):
    lease = lease_for(new_job(), states[0])
    for state in states:
        lease.advance(state)
    assert lease.state is max(states)
    assert lease.to_write().hands_back == (lease.state is LeaseState.STOPPED)


@pytest.mark.parametrize("progress", [Token(0, 1, "a"), Finished(0, "length")])
def test_a_last_attempt_has_the_worker_to_itself_until_it_logs_something_new(progress):
    lease = lease_for(new_job(n=2), LeaseState.ISOLATED)
    lease.replay([Token(1, 1, "a")])
    lease.record(Prefilled(0, 0))
    assert free_room([lease], CAPACITY) == [Room(0, 0)] * 3
    lease.record(progress)
    assert lease.state is LeaseState.RUNNING and free_room([lease], CAPACITY)[0].sequences > 0
    lease.record(Ended(Status.COMPLETED))
    assert free_room([lease], CAPACITY) == [Room(8, 1000)] * 3


@pytest.mark.parametrize("seed", range(20))
async def test_a_worker_claims_at_once_just_what_its_own_rule_has_room_for(store, seed):
    draw = random.Random(seed).choice
    jobs = [new_job(draw([1, 50, 300]), draw([1, 1, 3, 64]), draw([5, 500])) for _ in range(10)]
    for job in jobs:
        await Producer(store, POOL).submit(job, Terms())
    fitting = []
    for lease in map(lease_for, jobs):
        room = free_room(fitting, CAPACITY)[0]
        if room.sequences <= 0 or room.tokens < least_tokens(lease):
            break
        fitting.append(lease)

    consumer, wanted = Broker(store).worker().consumer, asyncio.Event()
    held = HeldJobs(consumer, EngineLoop(IdleEngine()), Observer("a", None), wanted.set)
    wanted.set()
    while wanted.is_set():
        wanted.clear()
        held.apply(writes := held.writes(), await consumer.exchange(writes, held.room()))
    assert [write.job_id for write in held.writes()] == [lease.job.id for lease in fitting]


@pytest.mark.parametrize("of_release_1", ["nothing", "the worker", "the whole job"])
async def test_a_job_that_has_grown_needs_more_room_at_its_next_claim(server, store, of_release_1):
    job, consumer = new_job(length=100, max_tokens=1000), Broker(store).worker().consumer
    await Producer(store, POOL).submit(job, Terms())

    async def claim(tokens, writes=()):
        return (await consumer.exchange(writes, [Room(8, tokens) for _ in Lane])).claims

    [first] = await claim(228)
    lease = JobLease(job, first.lease, 0, Footprint.of(job))
    for _ in range(300):
        lease.record(Token(0, 1, "a"))
    lease.advance(LeaseState.STOPPED)
    write = lease.to_write()
    if of_release_1 != "nothing":
        write.needed_tokens = None
    assert await claim(0, [write]) == []
    if of_release_1 == "the whole job":
        assert server.client.hdel(pool_key(POOL, Kind.JOB, job.id), "needed_tokens", "needed_at")
    assert [len(await claim(tokens)) for tokens in (527, 528)] == [0, 1]


@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(0, 300)), max_size=6), st.integers(0, 999)
)
def test_jobs_are_credited_with_just_what_the_engine_saves(jobs, used_tokens):
    leases = [lease_for(new_job(length)) for length, _ in jobs]
    for lease, (length, cached) in zip(leases, jobs, strict=True):
        lease.record(Prefilled(0, min(cached, length)))
    credit_sharing(leases, used_tokens)
    apart = sum(length for length, _ in jobs)
    assert sum(lease.shared_tokens for lease in leases) == max(apart - used_tokens, 0)
    assert all(0 <= lease.shared_tokens <= len(lease.job.prompts[0]) for lease in leases)


@pytest.mark.parametrize(("max_tokens", "logged"), [(3, 3), (4, 2)])
def test_the_token_that_fills_the_context_is_withheld_unless_it_is_the_last(max_tokens, logged):
    lease = lease_for(new_job(length=10, max_tokens=max_tokens))
    lease.max_model_len = 13
    for _ in range(3):
        lease.record(Token(0, 1, "a"))
    write = lease.to_write()
    assert (len(write.events), write.cause) == (logged, "outgrown" if logged < 3 else None)
    lease.log_withheld()
    assert (len(lease.to_write().events), lease.to_write().cause) == (3, None)


@given(
    st.lists(st.tuples(st.sampled_from("ptf"), st.integers(0, 3), st.integers(0, 60))), st.data()
)
def test_the_store_is_told_the_cached_tokens_of_just_what_it_has_logged(steps, data):
    """After a replay, and through writes that are cut short or get no reply."""
    kinds = {
        "p": lambda cached: Prefilled(0, cached),
        "t": lambda _: Token(0, 1, "t"),
        "f": lambda cached: Finished(0, "stop", cached_tokens=cached),
    }
    events = [kinds[kind](cached) for kind, cached, _ in steps]
    replayed, stored = data.draw(st.integers(0, len(events))), 0
    lease = lease_for(new_job())
    lease.replay(events[:replayed])
    for event, (_, _, max_bytes) in zip(events[replayed:], steps, strict=False):
        lease.record(event)
        write = lease.to_write(max_bytes * 10)
        if max_bytes % 5:
            stored = write.cached_tokens or stored
            lease.confirm(write)
            assert stored == sum(getattr(it, "cached_tokens", 0) for it in events[: lease.logged])
            assert lease.to_write(0).cached_tokens is None
