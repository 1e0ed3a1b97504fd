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
from tokenmill.params import SamplingParams
from tokenmill_worker.interface import Capacity
from tokenmill_worker.serving.compute_thread import EngineLoop
from tokenmill_worker.serving.held_jobs import HeldJobs
from tokenmill_worker.serving.leases import JobLease, LeaseState
from tokenmill_worker.serving.observer import Observer
from tokenmill_worker.serving.room import free_room, least_tokens

CAPACITY = Capacity(sequences=8, tokens=1000)  # as the workers of `Broker` have it


class IdleEngine:
    capacity = CAPACITY


def new_job(length=10, n=1, max_tokens=10):
    params = SamplingParams(max_tokens=max_tokens, seed=0, n=n)
    return Job(id=new_job_id(POOL), prompts=[[1] * length], params=params, fingerprint="f")


def lease_for(job, state=LeaseState.RUNNING):
    return JobLease(job, "lease", 0, Footprint.of(job), state)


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
