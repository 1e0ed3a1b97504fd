"""The official SDK through the transport, on real front ends. One file, so one fleet."""

import asyncio
import gc
import itertools
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import openai
import pytest

from harness import MODEL
from harness.fleet import Fleet
from harness.scripted import script_text
from harness.waiting import free_port, wait_for
from tests.client.rig import ENDPOINTS, Pieces, Tap, async_sdk, create, sdk, text_of
from tokenmill.client import (
    AsyncJobs,
    JobFailed,
    Jobs,
    RequestRefused,
    Transport,
    async_http_client,
    http_client,
)

LONG, ENDLESS = 150, 5000
STEP_SECONDS = 0.005


@pytest.fixture(scope="module")
def mill(tmp_path_factory, card):
    """No test ends its own front end, `mill.api`, or its worker."""
    with Fleet(tmp_path_factory.mktemp("client"), card) as fleet:
        fleet.start_api(wait=False)
        fleet.start_worker(step_seconds=STEP_SECONDS)
        wait_for(fleet.api.answers, "the front end")
        yield fleet


@pytest.fixture(scope="module")
def undisturbed(mill):
    """The long text of each endpoint, from the SDK alone."""
    streams = [create(mill.client(), endpoint, LONG, stream=True) for endpoint in ENDPOINTS]
    return [text_of(stream) for stream in streams]


def start_spare(mill, **settings):
    api = mill.start_api(**settings)
    mill.apis.insert(0, mill.apis.pop())
    return api


@contextmanager
def frozen(process):
    process.freeze()
    try:
        yield
    finally:
        process.thaw()


def job_of(stream):
    return stream.response.headers["x-job-id"]


def job_ids(mill):
    return {job["id"] for job in mill.http.get("/v1/jobs?limit=100").json()["data"]}


def begin_streams(mill, client):
    """A long stream on each endpoint, and the chunks up to its first text."""
    with frozen(mill.workers[0]):
        streams = [create(client, endpoint, LONG, stream=True) for endpoint in ENDPOINTS]
    heads = [[] for _ in streams]
    for stream, head in zip(streams, heads, strict=True):
        while not text_of(head):
            head.append(next(stream))
    return streams, heads


def finish_streams(streams, heads):
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda stream, head: text_of([*head, *stream]), streams, heads))


@pytest.mark.parametrize("stop", ["kill", "terminate", "freeze"])
def test_streams_go_on_through_another_front_end(mill, undisturbed, stop):
    doomed, tap = start_spare(mill, drain_seconds=0), Tap()
    silence = {"silence_seconds": 1.5} if stop == "freeze" else {}
    with sdk([doomed.url, mill.api.url], transport=tap, **silence) as client:
        streams, heads = begin_streams(mill, client)
        with frozen(mill.workers[0]):
            getattr(doomed, stop)()
            assert stop == "freeze" or doomed.wait() is not None
        assert finish_streams(streams, heads) == undisturbed
    assert tap.resumed_jobs() == set(map(job_of, streams))
    doomed.kill()


async def test_async_calls_wait_for_the_only_front_end_to_restart(mill, undisturbed):
    async def read(stream):
        return text_of([chunk async for chunk in stream])

    doomed, before = start_spare(mill), job_ids(mill)
    body = {"prompt": "Go on.", "max_tokens": LONG, "temperature": 0}
    async with (
        openai.AsyncOpenAI(api_key="none", http_client=async_http_client(doomed.url)) as client,
        AsyncJobs(doomed.url) as jobs,
    ):
        with frozen(mill.workers[0]):
            streams = [await create(client, each, LONG, stream=True) for each in ENDPOINTS]
            streams.append(await create(client, "responses", LONG, stream=True, background=True))
            blocking = asyncio.create_task(create(client, "completions", LONG))
            waiting = asyncio.create_task(jobs.wait(await jobs.submit("/v1/completions", body)))
            await asyncio.to_thread(wait_for, lambda: len(job_ids(mill) - before) == 6, "the jobs")
        reading = asyncio.gather(*map(read, streams))
        await asyncio.to_thread(mill.wait_for_tokens, job_of(streams[0]), 5)
        doomed.kill()
        restarted = await asyncio.to_thread(start_spare, mill, port=doomed.port)
        assert await reading == [*undisturbed, undisturbed[2]]
        assert (await blocking).choices[0].text == undisturbed[1]
        assert (await waiting)["choices"][0]["text"] == undisturbed[1]
    assert len(job_ids(mill) - before) == 6
    restarted.kill()


def cutting(rng):
    """Ends most streams early: at any byte or between events, with an error or cleanly."""

    def meddle(request, response):
        body = response.read()
        between_events = body.find(b"\n\n", rng.randrange(len(body) + 1)) + 2
        in_character = next((at for at, byte in enumerate(body) if 0x80 <= byte < 0xC0), 0)
        end = rng.choice([rng.randrange(len(body) + 1), between_events, in_character, len(body)])
        edges = sorted({0, end, *(rng.randrange(end + 1) for _ in range(5))})
        pieces = [body[start:stop] for start, stop in itertools.pairwise(edges)]
        pieces += rng.choice([[], [httpx2.ReadError("cut")]])
        return httpx2.Response(200, headers=response.headers, stream=Pieces(pieces))

    return meddle


@pytest.mark.parametrize("endpoint", ENDPOINTS)
def test_cuts_at_any_byte_leave_the_bytes_as_they_were(mill, endpoint):
    options = {
        "prompt": script_text('雪 "error" é\u2028🦊\n\ndata: [DONE]\n\n鱻') + " Go on.",
        "stream": True,
        "extra_headers": {"Idempotency-Key": f"cuts-{endpoint}"},
    }
    whole = create(mill.client(), endpoint, 60, **options).response.read()
    tap = Tap(cutting(random.Random(endpoint)))
    with sdk([mill.api.url] * 8, transport=tap) as client:
        for _ in range(20):
            assert create(client, endpoint, 60, **options).response.read() == whole
    assert len(tap.requests) > 40


def test_a_cut_stream_that_began_in_the_middle_goes_on(mill):
    response = create(mill.client(), "responses", 16)
    whole = list(mill.client().responses.retrieve(response.id, stream=True))
    route = f"/v1/jobs/job_{response.id.removeprefix('resp_')}/events"
    transport = Transport([mill.api.url] * 8, transport=Tap(cutting(random.Random(0))))
    with httpx2.Client(transport=transport, base_url=mill.api.url) as http:
        client = openai.OpenAI(api_key="none", http_client=http)
        for after in (-1, 0, 3, 9, len(whole) - 2, len(whole) - 1, 1000):
            events = client.responses.retrieve(response.id, stream=True, starting_after=after)
            assert list(events) == whole[after + 1 :]
            last = {"Last-Event-ID": str(after)} if after >= 0 else {}
            assert http.get(route, headers=last).text == mill.http.get(route, headers=last).text


def test_a_jobs_own_failure_is_passed_on(mill):
    tap = Tap()
    with sdk(mill.api.url, transport=tap) as client:
        chat = create(client, "chat", ENDLESS, stream=True)
        response = create(client, "responses", ENDLESS, stream=True)
        for stream in (chat, response):
            mill.http.post(f"/v1/jobs/{job_of(stream)}/cancel")
        with pytest.raises(openai.APIError) as raised:
            list(chat)
        assert raised.value.code == "cancelled"
        assert list(response)[-1].type == "response.failed"
    assert len(tap.requests) == 2


def test_a_stream_that_is_left_cancels_its_job(mill):
    with openai.OpenAI(api_key="none", http_client=http_client(mill.api.url)) as client:
        closed, broken_off, dropped, left_open = (
            create(client, "chat", ENDLESS, stream=True) for _ in range(4)
        )
        ids = [job_of(stream) for stream in (closed, broken_off, dropped)]
        closed.close()
        next(broken_off)
        del broken_off, dropped
        gc.collect()
        assert [mill.finish(job_id)["status"] for job_id in ids] == ["cancelled"] * 3
        assert mill.job(job_of(left_open))["ended_at"] is None
    assert mill.finish(job_of(left_open))["status"] == "cancelled"


def test_a_program_that_exits_in_mid_stream_cancels_its_job(mill):
    program = f"""
from tokenmill.client import http_client
http, body = http_client("{mill.api.url}"), dict(prompt="Go", max_tokens={ENDLESS}, stream=True)
reply = http.send(http.build_request("POST", "{mill.api.url}/v1/completions", json=body), stream=1)
print(reply.headers["x-job-id"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == ""
    assert mill.finish(done.stdout.strip())["status"] == "cancelled"


def test_an_event_loop_that_ends_in_mid_stream_cancels_its_job(mill, caplog):
    async def leave():
        stream = await create(async_sdk(mill.api.url), "chat", ENDLESS, stream=True)
        await anext(stream)
        return stream

    assert mill.finish(job_of(asyncio.run(leave())))["status"] == "cancelled"
    # The loop may log that the SDK is closing a generator of its own, but no error of the client's.
    assert "tokenmill/client/" not in caplog.text


def test_a_job_that_the_user_can_come_back_for_is_not_cancelled(mill):
    with sdk(mill.api.url) as client, frozen(mill.workers[0]):
        streams = [
            create(client, "chat", stream=True, extra_headers={"Idempotency-Key": "mine"}),
            create(client, "responses", 16, stream=True, background=True),
        ]
        for stream in streams:
            stream.close()
    assert [mill.finish(job_of(stream))["status"] for stream in streams] == ["completed"] * 2


async def test_a_cancelled_task_cancels_its_job(mill):
    async def read():
        async with await create(client, "chat", ENDLESS, stream=True) as stream:
            async for _ in stream:
                is_reading.set()

    before, is_reading = job_ids(mill), asyncio.Event()
    async with async_sdk(mill.api.url) as client:
        tasks = [asyncio.create_task(each) for each in (read(), create(client, "chat", ENDLESS))]
        await is_reading.wait()
        await asyncio.to_thread(wait_for, lambda: len(job_ids(mill) - before) == 2, "both jobs")
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)
        assert [mill.finish(each)["status"] for each in job_ids(mill) - before] == ["cancelled"] * 2


def test_submit_and_wait_give_the_result_or_say_why_not(mill):
    body = {"model": MODEL, "messages": [{"role": "user", "content": script_text("Paris")}]}
    with Jobs([f"http://127.0.0.1:{free_port()}", mill.api.url]) as jobs:
        job_id = jobs.submit("/v1/chat/completions", body, idempotency_key="capital")
        assert jobs.submit("/v1/chat/completions", body, idempotency_key="capital") == job_id
        assert jobs.wait(job_id)["choices"][0]["message"]["content"] == "Paris"

        job_id = jobs.submit("/v1/completions", {"prompt": "Go on.", "max_tokens": ENDLESS})
        with pytest.raises(TimeoutError, match=f"{job_id} is still"):
            jobs.wait(job_id, timeout_seconds=0.05)
        mill.http.post(f"/v1/jobs/{job_id}/cancel")
        with pytest.raises(JobFailed, match=f"{job_id} ended as cancelled") as failed:
            jobs.wait(job_id)
        assert (failed.value.code, failed.value.job["id"]) == ("cancelled", job_id)

        with pytest.raises(RequestRefused, match=r"400: .*temperature"):
            jobs.submit("/v1/chat/completions", body | {"temperature": -1})
        with pytest.raises(RequestRefused, match="job_not_found"):
            jobs.wait("job_unknown")
