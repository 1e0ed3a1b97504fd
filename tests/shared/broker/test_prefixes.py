"""A job goes to the worker that has the start of its prompt, unless that would make it wait."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.shared.broker.conftest import COMPLETED, ids, new_job
from tokenmill.broker.prefixes import prefixes_of
from tokenmill.broker.producer import Terms
from tokenmill.jobs import Lane

END = 2
START = [*range(100, 140), END]


def digests(prompt, key="", **fields):
    return {each.digest for each in prefixes_of(new_job(prompt=prompt, **fields), {END}, key)}


@given(st.integers(32, 5000), st.integers(0, 5000), st.booleans())
def test_a_later_turn_finds_most_of_an_earlier_one(length, more, has_messages):
    first = [3 + place for place in range(length)] + [END] * has_messages
    earlier = prefixes_of(new_job(prompt=first), {END})
    later = digests([*first, *[7] * more, END, 8, END])
    found = max(each.tokens for each in earlier if each.digest in later)
    assert found == len(first) if has_messages else 2 * found > length
    assert len(later) <= 20


def test_no_prefix_is_shared_across_tenants_salts_or_keys():
    found = [
        digests(START),
        digests(START, tenant="other"),
        digests(START, cache_salt="salt"),
        digests(START, "key"),
        digests(START, "key", tenant="other"),
    ]
    assert all(found) and len(set().union(*found)) == sum(map(len, found))
    assert digests([1], "key") < digests(START, "key")
    assert not digests(START, lane=Lane.BATCH)


@pytest.fixture
async def workers(broker, server):
    """The first has run START, and now has less room than the second."""
    owner, other = await broker.join("owner"), await broker.join("other")
    with server.client.pubsub() as wakes:
        wakes.ssubscribe(owner.consumer.wake_channel, other.consumer.wake_channel)
        await submit(broker, START)
        [claim] = await owner.claim()
        await owner.write(claim, 0, 1, ending=COMPLETED)
        await owner.claim(4)
        await other.claim(8)
        yield owner, other


async def submit(broker, prompt, **fields):
    job = new_job(prompt=prompt, **fields)
    await broker.producer.submit(job, Terms(prefixes=prefixes_of(job, {END})))
    return job.id


def is_reserved(server):
    return bool(server.client.keys("*:reserved"))


async def test_the_next_turn_is_reserved_for_the_owner(broker, server, workers):
    job_id = await submit(broker, [*START, 5, 6, END])
    assert is_reserved(server) and not server.client.keys("*:line:*")
    assert ids(await workers[0].claim(4)) == [job_id] and not is_reserved(server)


async def test_another_tenants_job_is_not(broker, server, workers):
    await submit(broker, START, tenant="other")
    assert not is_reserved(server)


@pytest.mark.parametrize("owner_has", ["no room", "far less room", "no plugin", "left"])
async def test_a_job_does_not_wait_for_an_owner_that_has(broker, server, workers, owner_has):
    owner, other = workers
    await owner.claim(0 if owner_has == "no room" else 4, leaving=owner_has == "left")
    await other.claim(100 if owner_has == "far less room" else 8)
    await submit(broker, START, plugins=["dry"] if owner_has == "no plugin" else [])
    assert not is_reserved(server) and server.client.keys("*:line:*")


@pytest.mark.parametrize("owner_is", ["frozen", "full by now"])
async def test_a_reservation_soon_ends(broker, workers, owner_is):
    owner, other = workers
    job_id = await submit(broker, START)
    await (asyncio.sleep(0.15) if owner_is == "frozen" else owner.claim(0))
    assert ids(await other.claim(8)) == [job_id]


async def test_a_reserved_job_can_be_cancelled(broker, server, workers):
    await broker.producer.cancel(await submit(broker, START))
    assert await workers[0].claim(4) == []
    assert not is_reserved(server) and not server.client.keys("*:waiting:*")


async def test_a_common_prefix_does_not_draw_every_job_to_one_worker(broker, server, workers):
    reserved = []
    for question in range(6):
        await submit(broker, [*START, 1000 + question, END])
        reserved.append(is_reserved(server))
        await workers[0].claim(4)
    assert reserved == [True] * 3 + [False] * 3
