"""Workers and engines die under four kinds of reply.

A token that is lost or repeated shifts the context of all that follow it, so each reply is compared
with what transformers computes from the very ids that the client received.
"""

import itertools
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.fleet import read_events
from harness.waiting import wait_for
from tests.engines.requests import (
    FORMAT,
    TOOLS,
    assert_fits_schema,
    assert_is_likeliest,
    assert_logprobs_match,
    chat,
)

LONG = {"max_tokens": 120, "min_tokens": 120}
HELD = {"max_tokens": 300, "logprobs": True}
KINDS = {
    "streamed": chat(**LONG),
    "two choices": chat(n=2, temperature=1, top_k=3, logprobs=True, **LONG),
    "schema": chat(response_format=FORMAT, **HELD),
    "tool": chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, **HELD),
}


class Reply:
    """A stream as its client has read it so far."""

    def __init__(self, kind):
        self.kind = kind
        self.job_id = self.prompt = None
        self.ids, self.logprobs, self.texts = defaultdict(list), defaultdict(list), defaultdict(str)
        self.finish_reasons = {}

    @property
    def length(self):
        return sum(map(len, list(self.ids.values())))

    def read(self, fleet):
        body = KINDS[self.kind] | {"stream": True}
        with fleet.http.stream("POST", "/v1/chat/completions", json=body, timeout=600) as response:
            self.job_id = response.headers["x-job-id"]
            for _, data in read_events(response):
                if data != "[DONE]":
                    assert "error" not in data, data
                    self.prompt = self.prompt or data.get("prompt_token_ids")
                    for choice in data["choices"]:
                        self._take(choice["index"], choice)

    def _take(self, index, choice):
        self.ids[index] += choice.get("token_ids") or ()
        entries = (choice.get("logprobs") or {}).get("content") or ()
        self.logprobs[index] += [entry["logprob"] for entry in entries]
        self.texts[index] += choice["delta"].get("content") or ""
        for call in choice["delta"].get("tool_calls") or ():
            self.texts[index] += call["function"].get("arguments") or ""
        if choice["finish_reason"]:
            assert self.finish_reasons.setdefault(index, choice) is choice

    def check(self, fleet, logprobs_after):
        whole = fleet.job(self.job_id)["result"]["choices"]
        assert [choice["token_ids"] for choice in whole] == [self.ids[i] for i in sorted(self.ids)]
        assert self.finish_reasons.keys() == self.ids.keys()
        for index, ids in self.ids.items():
            rows = logprobs_after(self.prompt, ids)
            if self.kind != "streamed":
                assert_logprobs_match(rows, ids, self.logprobs[index])
            if self.kind in ("schema", "tool"):
                assert_fits_schema(self.texts[index])
                continue
            rows[:, list(fleet.card.eos_token_ids)] = -1e9  # for min_tokens
            assert len(ids) == LONG["max_tokens"]
            assert_is_likeliest(rows, ids, KINDS[self.kind].get("top_k", 1))


def strike_until_each_kind_is_hit(fleet, strike, logprobs_after, points):
    """Each kind's client asks again and again, and `strike` comes whenever all have new tokens."""
    replies, hits, is_over = defaultdict(list), defaultdict(set), threading.Event()

    def keep_asking(kind):
        while not is_over.is_set():
            replies[kind].append(reply := Reply(kind))
            reply.read(fleet)

    def lengths():
        for client in clients:
            if client.done():
                client.result()
        return [sum(reply.length for reply in replies[kind]) for kind in KINDS]

    with ThreadPoolExecutor(len(KINDS)) as threads:
        clients = [threads.submit(keep_asking, kind) for kind in KINDS]
        try:
            for gap in itertools.cycle([1, 3, 2, 5]):
                goals = [length + gap for length in lengths()]
                wait_for(
                    lambda goals=goals: (
                        all(map(int.__ge__, lengths(), goals))
                        and all(each[-1].length for each in replies.values())
                    ),
                    "new tokens",
                    seconds=300,
                )
                struck = {kind: (each[-1], each[-1].length) for kind, each in replies.items()}
                strike()
                for kind, point in struck.items():
                    if fleet.job(point[0].job_id)["status"] != "completed":
                        hits[kind].add(point)
                if all(len(hits[kind]) >= points for kind in KINDS):
                    break
        finally:
            is_over.set()
    for client in clients:
        client.result()
    for kind in KINDS:
        assert sum(fleet.job(each.job_id)["attempts"] - 1 for each in replies[kind]) >= points
        for reply in replies[kind]:
            reply.check(fleet, logprobs_after)


@pytest.mark.timeout(900)
def test_the_worker_is_killed(fleet, engine, logprobs_after, points):
    def strike():
        fleet.workers[-1].kill()
        fleet.start_worker(**engine.settings, lease_seconds=1)

    fleet.start_api()
    fleet.start_worker(**engine.settings, lease_seconds=1)
    strike_until_each_kind_is_hit(fleet, strike, logprobs_after, points)


@pytest.mark.timeout(3600)
def test_the_engine_is_killed(fleet, engine, logprobs_after, points):
    def strike():
        engine.server.kill()
        engine.server.start()

    fleet.start_api()
    worker = fleet.start_worker(**engine.settings)
    strike_until_each_kind_is_hit(fleet, strike, logprobs_after, points)
    assert worker.is_alive and worker.log.count(" is lost: ") >= points


def test_a_frozen_engine_is_waited_for(fleet, engine):
    fleet.start_api()
    fleet.start_worker(**engine.settings, lease_seconds=2)
    body = {"prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 48}
    fleet.wait_for_tokens(job_id := fleet.submit(body))
    engine.server.freeze()
    try:
        fleet.wait_for_status(job_id, "queued")
    finally:
        engine.server.thaw()
    text = fleet.finish(job_id)["result"]["choices"][0]["text"]
    assert len(text) == 48 and "".join(f" {number}," for number in range(4, 40)).startswith(text)


def test_a_reply_without_one_whole_character_is_no_stall(fleet, engine, card):
    fleet.start_api()
    worker = fleet.start_worker(**engine.settings, stall_seconds=3)
    body = {"prompt": "a", "max_tokens": 1000, "allowed_token_ids": [card.tokenizer.id_of(b"\xf0")]}
    fleet.finish(fleet.submit(body | {"max_tokens": 1}))
    assert fleet.job(fleet.submit(body), wait=5)["attempts"] == 1 and "lost" not in worker.log
