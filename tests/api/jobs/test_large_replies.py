"""A large reply is served in about its own size of memory, or refused at a stated limit."""

import asyncio
import json
import re
import threading
from pathlib import Path

import pytest

from harness.fleet import Fleet, read_events
from harness.waiting import wait_for
from tests.api.dialects.rig import CHAT, COMPLETIONS, HELLO, RESPONSES, Rig, refusal, variant
from tokenmill.events import Logprobs, Prefilled, Token
from tokenmill.jobs import Status
from tokenmill_api import limits
from tokenmill_api.dialects.rendering import Packed, Renderer
from tokenmill_api.http.streaming import EventStream
from tokenmill_api.jobs import replies

TOP_20 = {"logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module")
def running(tmp_path_factory, card):
    with Fleet(tmp_path_factory.mktemp("large"), card) as fleet:
        worker = fleet.start_worker(wait=False)
        fleet.start_api()
        wait_for(worker.is_ready, "the worker")
        yield fleet


@pytest.fixture(scope="module")
def long_model():
    return variant(context_length=2**17)


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


def test_a_large_reply_takes_little_more_memory_than_its_bytes(running):
    body = {"messages": HELLO, "n": 128, "max_tokens": 1, "ignore_eos": True, **TOP_20}
    running.http.post(CHAT, json=body).raise_for_status()
    Path(f"/proc/{running.api.pid}/clear_refs").write_text("5")  # the peak starts anew
    before = peak_bytes(running.api)
    reply = running.http.post(CHAT, json=body | {"max_tokens": 48}).raise_for_status()
    polled = running.http.get(f"/v1/jobs/{reply.headers['x-job-id']}")
    assert peak_bytes(running.api) - before < 3 * len(reply.content)
    assert int(reply.headers["content-length"]) == len(reply.content) > 7_000_000
    assert reply.content in polled.content
    entries = [choice["logprobs"]["content"] for choice in reply.json()["choices"]]
    assert [[len(each["top_logprobs"]) for each in row] for row in entries] == [[20] * 48] * 128


def test_a_stream_of_long_frames_has_the_whole_replys_values_and_resumes(running):
    body = {"prompt": ["a\u2028é " * 80, "b"], "n": 2, "max_tokens": 2, "logprobs": 20}
    job_id = running.submit(body | {"echo": True, "prompt_logprobs": 20})
    choices = running.finish(job_id)["result"]["choices"]
    streamed = running.http.get(f"/v1/jobs/{job_id}/events")
    events = list(read_events(streamed))
    assert max(map(len, streamed.content.split(b"\n"))) > 2**19
    assert [number for number, _ in events] == list(range(len(events)))
    for whole in choices:
        chunks = [data["choices"][0] for _, data in events[:-1]]
        chunks = [chunk for chunk in chunks if chunk["index"] == whole["index"]]
        assert chunks[0]["prompt_logprobs"] == whole["prompt_logprobs"]
        tops = [top for chunk in chunks[:-1] for top in chunk["logprobs"]["top_logprobs"]]
        assert tops == whole["logprobs"]["top_logprobs"]
    resumed = running.http.get(f"/v1/jobs/{job_id}/events", headers={"last-event-id": "0"})
    assert list(read_events(resumed)) == events[1:]


@pytest.mark.parametrize(
    ("url", "body", "advice"),
    [
        (COMPLETIONS, {"prompt": [[7] * 400] * 2048, "prompt_logprobs": 20}, "fewer prompts"),
        (CHAT, {"messages": HELLO, "n": 128, "max_tokens": 2000, **TOP_20}, "at most 1560"),
        (COMPLETIONS, {"prompt": ["a"] * 32, "n": 128, "max_tokens": 2000}, "at most 1024"),
    ],
    ids=["prompts", "logprobs", "tokens"],
)
def test_a_reply_above_a_limit_is_refused_with_the_way_out(running, url, body, advice):
    reply = running.http.post(url, json=body)
    assert reply.status_code == 400
    assert "4194304" in reply.text and advice in reply.text


def test_what_chats_and_evals_ask_for_is_within_the_limits(long_model):
    chat = Rig(CHAT, long_model, **TOP_20)
    assert chat.params.max_tokens == 2**17 - len(chat.prompts[0])
    scoring = {"echo": True, "max_tokens": 1}
    assert Rig(COMPLETIONS, long_model, prompt=[[7] * 8192] * 32, logprobs=10, **scoring).prompts
    assert Rig(COMPLETIONS, long_model, prompt=[7] * 131_000, logprobs=1, **scoring).prompts
    assert Rig(CHAT, long_model, n=128, max_tokens=32_768).params.max_tokens == 32_768


def test_one_prompts_scores_are_limited(long_model):
    most = limits.MAX_PROMPT_LOGPROBS // 21
    assert Rig(COMPLETIONS, long_model, prompt=[7] * most, prompt_logprobs=20).prompts
    error = refusal(COMPLETIONS, long_model, prompt=[7] * (most + 1), echo=True, logprobs=20)
    assert f"at most {most} tokens" in error.message
    assert refusal(RESPONSES, long_model, input=" a" * most, prompt_logprobs=20).param == "input"


def test_a_ceiling_that_was_not_stated_gives_way(long_model):
    assert Rig(CHAT, long_model, n=128, **TOP_20).params.max_tokens == 1560
    assert Rig(CHAT, long_model, n=128).params.max_tokens == limits.MAX_REPLY_TOKENS // 128
    assert refusal(CHAT, long_model, n=128, min_tokens=1561, **TOP_20).param == "max_tokens"
    crowded = {"prompt": [[7] * 97] * 2048, "echo": True, "logprobs": 20}
    assert refusal(COMPLETIONS, long_model, **crowded).param == "max_tokens"


@pytest.mark.parametrize(
    ("fields", "events", "is_on_the_loop"),
    [
        ({}, [Prefilled(0, 0), *[Token(0, 7, "a")] * 100], True),
        ({"logprobs": 20}, [Token(0, 7, "a", Logprobs(0, 1, [], []))] * 100, False),
        ({"prompt_logprobs": 20}, [Prefilled(0, 0, [Logprobs(0, 1, [], [])] * 199)], False),
    ],
)
async def test_only_small_runs_are_folded_on_the_loop(monkeypatch, fields, events, is_on_the_loop):
    threads = []
    monkeypatch.setattr(Renderer, "fold", lambda *_: threads.append(threading.current_thread()))
    await replies._fold(Rig(COMPLETIONS, prompt=[7] * 200, **fields).renderer(), events)
    assert [thread is threading.current_thread() for thread in threads] == [is_on_the_loop]


def test_a_responses_last_frames_share_their_logprobs_with_its_body():
    rig = Rig(RESPONSES, include=["message.output_text.logprobs"], top_logprobs=20)
    scores = Logprobs(-1.0, 1, list(range(100, 120)), [-2.0] * 20)
    first, *_, finished, ended = rig.log_of("")
    renderer = rig.renderer()
    frames = renderer.fold([first, *[Token(0, 7, "a", scores)] * 500, finished, ended])
    pieces = [piece for frame in frames if isinstance(frame, Packed) for piece in frame.pieces()]
    body = renderer.packed_body(Status.COMPLETED)
    distinct = sum({id(piece): len(piece) for piece in pieces}.values())
    assert 3.9 * len(bytes(body)) < sum(map(len, pieces)) and distinct < 1.1 * len(bytes(body))
    assert json.loads(bytes(frames[-1]).partition(b"data: ")[2])["response"] == body.unpack()


@pytest.mark.parametrize(("num_writes", "advice"), [(1, b""), (2, b"Last-Event-ID: 0")])
async def test_a_stop_never_adds_to_a_part_of_a_frame(num_writes, advice):
    async def runs():
        yield [Packed([b"data: " + b"1" * 2**18, b"\n\n"]), b"data: 2\n\n"]

    async def send(message):
        if message.get("more_body") and len(sent) == num_writes + 1:
            streaming.cancel()
            await asyncio.Event().wait()
        sent.append(message)

    sent, stream = [], EventStream(runs(), job_id="job", keep_alive_seconds=9)
    streaming = asyncio.create_task(stream({}, asyncio.Event().wait, send))
    await streaming
    assert advice in sent[-1]["body"] and bool(sent[-1]["body"]) == bool(advice)
