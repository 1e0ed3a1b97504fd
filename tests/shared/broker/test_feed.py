"""A feed gives each event once and in order, whatever pub/sub does."""

import asyncio
import shutil
from functools import partial

import pytest

from tests.shared.broker.conftest import COMPLETED, tokens
from tokenmill.broker.log import JOB_LOST, LOG_DIVERGED
from tokenmill.broker.store import StoreUnavailable
from tokenmill.jobs import Status


async def take(feed, count=None):
    """At least `count` events, or all of them."""
    events = []
    async for run in feed:
        events += run
        if count is not None and len(events) >= count:
            break
    return events


async def after_a_lost_tail(broker, server, claim, write, folder, length, text):
    """What a feed that has read six tokens gets, once the last four are lost and written anew."""
    await write(0, 2)
    saved = shutil.copytree(server.folder, folder / "store")
    await write(2, 6)
    with broker.follow(claim.job_id) as feed:
        await take(feed, 6)
        server.kill()
        shutil.copytree(saved, server.folder, dirs_exist_ok=True)
        server.start()
        try:
            await write(2, length, text=text, ending=COMPLETED)
        except StoreUnavailable:  # on a connection to the killed server
            await write(2, length, text=text, ending=COMPLETED)
        return await take(feed)


@pytest.fixture
async def running(broker):
    await broker.submit()
    worker = broker.worker()
    [claim] = await worker.claim()
    return worker, claim


async def test_a_reader_that_comes_after_the_end_gets_everything(broker, running):
    worker, claim = running
    await worker.write(claim, 0, 1500, ending=COMPLETED)
    with broker.follow(claim.job_id) as feed:
        *events, ending = await take(feed)
    assert (events, ending.status) == (tokens(0, 1500), Status.COMPLETED)


async def test_readers_that_join_at_any_time_agree(broker, running):
    worker, claim = running

    async def read():
        with broker.follow(claim.job_id) as feed:
            return await take(feed)

    readers = []
    for position in range(40):
        readers.append(asyncio.create_task(read()))
        await worker.write(claim, position, position + 1)
    await worker.write(claim, 40, 40, ending=COMPLETED)
    assert await asyncio.gather(*readers) == [await broker.log(claim.job_id)] * 40


async def test_a_lost_last_message_is_found_in_the_log(broker, running):
    worker, claim = running
    await worker.write(claim, 0, 1)
    with broker.follow(claim.job_id) as feed:
        await take(feed, 1)
        feed.on_message = lambda message: None
        await worker.write(claim, 1, 2, ending=COMPLETED)
        assert await take(feed) == (await broker.log(claim.job_id))[1:]


async def test_a_dropped_subscription_is_repaired(broker, server, running):
    worker, claim = running
    await worker.write(claim, 0, 1)
    with broker.follow(claim.job_id) as feed:
        events = await take(feed, 1)
        assert server.client.client_kill_filter(_type="pubsub") == 1
        await worker.write(claim, 1, 5, ending=COMPLETED)
        assert events + await take(feed) == await broker.log(claim.job_id)


async def test_a_reader_that_does_not_read_holds_little(broker, running):
    worker, claim = running
    await worker.write(claim, 0, 1, text="x" * 1000)
    with broker.follow(claim.job_id) as slow, broker.follow(claim.job_id) as quick:
        first = await take(slow, 1)
        reading = asyncio.create_task(take(quick))
        for start in range(1, 2001, 20):
            await worker.write(claim, start, start + 20, text="x" * 1000)
        await worker.write(claim, 2001, 2001, ending=COMPLETED)
        everything = await reading
        assert sum(map(len, slow._messages)) < 100_000
        assert first + await take(slow) == everything
        assert len(everything) == 2002


async def test_a_store_that_comes_back_empty_ends_the_feed(broker, server, running):
    worker, claim = running
    await worker.write(claim, 0, 1)
    with broker.follow(claim.job_id) as feed:
        await take(feed, 1)
        server.restart(empty=True)
        assert await take(feed) == [JOB_LOST]


@pytest.mark.parametrize(
    ("text", "length", "is_spliced"), [("t", 8, True), ("other", 8, False), ("other", 3, False)]
)
async def test_a_feed_ahead_of_the_log_goes_on_only_with_the_same_text(
    broker, server, running, tmp_path_factory, text, length, is_spliced
):
    worker, claim = running
    write, folder = partial(worker.write, claim), tmp_path_factory.mktemp("saved")
    rest = await after_a_lost_tail(broker, server, claim, write, folder, length, text)
    assert rest == ((await broker.log(claim.job_id))[6:] if is_spliced else [LOG_DIVERGED])
