"""Entries of several events, and the bounds in bytes on reading them."""

import asyncio
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.shared.broker.conftest import COMPLETED, POOL, ids, tokens
from tests.shared.broker.test_feed import after_a_lost_tail, take
from tokenmill.broker.consumer import Room, Write
from tokenmill.broker.feed import EndWatch
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.log import LOG_DIVERGED, LogReader, mark_after
from tokenmill.events import Token, encode_event
from tokenmill.jobs import Lane, Status


async def pack(worker, claim, start, stop, *, text="t", before="t", **fields):
    """Logs tokens `start` to `stop` as one entry, after tokens whose text was `before`."""
    events = [encode_event(each) for each in tokens(start, stop, text)]
    mark = mark_after(mark_after(b"", map(encode_event, tokens(0, start, before))), events)
    texts = [each.decode() for each in events]
    write = Write(claim.job_id, claim.lease, start, texts, stop, 0, mark=mark.decode(), **fields)
    return await worker.consumer.exchange([write], [Room(0, 0) for _ in Lane])


@pytest.fixture
async def running(broker):
    await broker.submit(is_streamed=True)
    worker = await broker.join("a")
    [claim] = await worker.claim()
    return worker, claim


@given(st.lists(st.text(), min_size=1), st.data())
def test_a_reader_gets_each_event_once_however_entries_cut_and_overlap(texts, data):
    events = [Token(0, number, text) for number, text in enumerate(texts)]
    encoded, reader, read = list(map(encode_event, events)), LogReader(None, POOL, ""), []
    while reader.position < len(events):
        start = data.draw(st.integers(0, reader.position))
        stop = data.draw(st.integers(reader.position + 1, len(events)))
        entry = mark_after(b"", encoded[:stop]) + b"\n".join(encoded[start:stop])
        read += reader.accept_entries([entry], stop)
        assert reader.accept_entries([entry], stop) == []
    assert read == events


@pytest.mark.parametrize("is_brief", [False, True])
async def test_a_write_is_one_entry_and_a_repeat_adds_only_what_is_new(
    broker, server, running, is_brief
):
    worker, claim = running
    await pack(worker, claim, 0, 5)
    for stop in (9, 9, 7, 12):
        assert not (await pack(worker, claim, 5, stop, is_brief=is_brief)).gone
    assert await broker.log(claim.job_id) == tokens(0, 12)
    entries = server.client.xrange(pool_key(POOL, Kind.LOG, claim.job_id))
    assert [entry_id for entry_id, _ in entries] == ["0-5", "0-9", "0-12"]
    assert (await broker.producer.state(claim.job_id)).generated_tokens == 12

    assert (await pack(worker, claim, 13, 15, is_brief=is_brief)).gone == [claim.job_id]
    assert (await pack(worker, claim, 12, 15, is_brief=is_brief)).gone == [claim.job_id]
    [again] = await worker.claim()
    assert again.read()[1] == tokens(0, 12)


@pytest.mark.parametrize("text", ["t", "other"])
async def test_a_feed_ahead_of_the_log_takes_the_same_text_in_other_entries(
    broker, server, running, tmp_path_factory, text
):
    worker, claim = running
    write, folder = partial(pack, worker, claim), tmp_path_factory.mktemp("saved")
    rest = await after_a_lost_tail(broker, server, claim, write, folder, 9, text)
    assert rest == ((await broker.log(claim.job_id))[6:] if text == "t" else [LOG_DIVERGED])


async def test_a_log_stays_in_format_1_if_release_1_made_its_job_or_began_it(broker, server):
    new, theirs, begun = [await broker.submit() for _ in range(3)]
    server.client.hdel(pool_key(POOL, Kind.JOB, theirs), "log_format")
    worker = broker.worker()
    claims = {claim.job_id: claim for claim in await worker.claim(3)}
    assert [claims[each].mark for each in (new, theirs)] == [b"", None]
    await pack(worker, claims[new], 0, 2, hands_back=True)
    await worker.write(claims[begun], 0, 2, hands_back=True)
    marks = {claim.job_id: claim.mark for claim in await worker.claim(3)}
    assert marks == {new: mark_after(b"", map(encode_event, tokens(0, 2))), begun: None}


async def test_the_worker_learns_when_a_stream_comes_and_goes(broker, server, running):
    worker, claim = running
    with server.client.pubsub() as wakes:
        wakes.ssubscribe(worker.consumer.wake_channel)
        assert wakes.get_message(timeout=5)["type"] == "ssubscribe"
        assert (await pack(worker, claim, 0, 1)).unheard == {claim.job_id}
        with broker.follow(claim.job_id) as feed:
            await take(feed, 1)
            assert wakes.get_message(timeout=5)["data"] == f"?{claim.job_id}"
            assert not (await pack(worker, claim, 1, 2)).unheard
        await broker.producer.cancel(claim.job_id)
        assert wakes.get_message(timeout=5)["data"] == f"?{claim.job_id}"


async def test_pages_and_claims_are_bounded_in_bytes(broker, running):
    worker, claim = running
    text = "x" * 100_000
    for position in range(40):
        await worker.write(claim, position, position + 1, text=text, hands_back=position == 39)
    reader, pages = LogReader(broker.store, POOL, claim.job_id), []
    while reader.has_more:
        pages.append(await reader.read_page())
    assert max(map(len, pages)) == 3 and sum(map(len, pages)) == 40

    large = [await broker.submit(prompt=[123456] * 50_000) for _ in range(8)]
    big = await broker.join("big", context=10**6)
    room = [Room(100, 10**7) for _ in Lane]
    first = await big.consumer.exchange([], room)
    assert ids(first.claims) == [claim.job_id, *large[:3]] and first.next_expiry_seconds == 0
    assert (first.claims[0].entries, first.claims[0].log_length) == ([], 40)
    assert await big.consumer.read_log(claim.job_id) == tokens(0, 40, text)


async def test_collecting_stops_after_a_long_log(broker):
    job_ids, worker = [await broker.submit() for _ in range(2)], broker.worker()
    for claim in await worker.claim(2):
        await worker.write(claim, 0, 8, text="x" * 100_000, ending=COMPLETED)
    found = await broker.producer.collect(job_ids, 2**30)
    assert [len(each.events) for each in found.ended] == [9] and found.is_partial


async def test_waiting_for_the_end_reads_none_of_the_log(broker, server, running):
    worker, claim = running
    await pack(worker, claim, 0, 51_000)
    server.client.config_resetstat()
    watch = EndWatch(broker.store, broker.subscriber, POOL, claim.job_id)
    waiting = asyncio.create_task(watch.wait())
    while "cmdstat_hget" not in server.client.info("commandstats"):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    await pack(worker, claim, 51_000, 51_001)
    assert not waiting.done()
    await broker.producer.cancel(claim.job_id)
    await waiting
    assert await broker.status(claim.job_id) is Status.CANCELLED
    assert "cmdstat_xrange" not in server.client.info("commandstats")
