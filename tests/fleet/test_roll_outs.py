"""Workers are replaced by others with new weights."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness import MODEL
from harness.waiting import wait_for
from tests.api.batches.rig import (
    COMPLETIONS,
    read_file,
    row,
    start_batch,
    start_chores,
    wait_for_batch,
)
from tests.support.unserved import wait_longer


def open_stream(client, seed, max_tokens):
    messages = [{"role": "user", "content": "Go on."}]
    return client.chat.completions.create(
        model=MODEL, messages=messages, seed=seed, max_tokens=max_tokens, stream=True
    )


def read_stream(chunks):
    """The one name of its weights, and its text."""
    chunks = [chunk for chunk in chunks if chunk.choices[0].delta.content]
    [name] = {chunk.system_fingerprint for chunk in chunks}
    return name, "".join(chunk.choices[0].delta.content for chunk in chunks)


def strand(fleet):
    """Waits until the fleet has found jobs that nobody can continue, and lets 45 s go by."""
    fleet.wait_for_unserved()
    wait_longer(fleet.store, fleet.pool, 45)


def test_an_old_worker_takes_nothing_new_finishes_what_only_it_can_run_and_exits(fleet):
    client = fleet.start_api().client()
    old = fleet.join_worker(step_seconds=0.02)
    stream = open_stream(client, 0, 200)
    chunks = [next(stream) for _ in range(5)]
    fleet.join_worker(weights=1)
    old.terminate()
    wait_for(lambda: fleet.live_workers()[old.pid]["is_draining"], "the drain")
    with ThreadPoolExecutor(8) as threads:
        fresh = list(threads.map(lambda seed: read_stream(open_stream(client, seed, 9)), range(8)))
    name, text = read_stream([*chunks, *stream])
    assert old.wait() == 0 and "finishing 1 jobs that need these weights" in old.log
    assert name == fleet.name_of(0) and {name for name, _ in fresh} == {fleet.name_of(1)}

    fleet.workers[1].terminate()
    fleet.workers[1].wait()
    fleet.start_worker()
    assert read_stream(open_stream(client, 0, 200)) == (name, text)


@pytest.mark.slow
def test_replacing_every_worker_under_steady_streams_fails_none_and_mixes_none(fleet):
    client, replies, is_over = fleet.start_api().client(), [], threading.Event()

    def ask(seed):
        return read_stream(open_stream(client, seed, 20 + 10 * seed))

    def keep_asking(seed):
        while not is_over.is_set():
            replies.append((seed, *ask(seed)))

    def wait_for_more_replies():
        count = len(replies) + 12
        wait_for(lambda: len(replies) >= count or any(each.done() for each in asking), "replies")

    old = [fleet.join_worker(step_seconds=0.01) for _ in range(3)]
    calm = {(seed, *ask(seed)) for seed in range(6)}
    with ThreadPoolExecutor(6) as threads:
        asking = [threads.submit(keep_asking, seed) for seed in range(6)]
        try:
            # One alone, as a rolling update does, and then the rest together.
            for leaving in (old[:1], old[1:]):
                wait_for_more_replies()
                for _ in leaving:
                    fleet.join_worker(step_seconds=0.01, weights=1)
                for worker in leaving:
                    worker.terminate()
                assert [worker.wait() for worker in leaving] == [0] * len(leaving)
            wait_for_more_replies()
        finally:
            is_over.set()
    for each in asking:
        each.result()
    calm |= {(seed, *ask(seed)) for seed in range(6)}
    assert len({text for _, _, text in calm}) == 12, "the new weights give other text"
    assert set(replies) == calm


@pytest.mark.parametrize("cut_by", ["--finish-seconds", "a second Ctrl-C"])
def test_a_stranded_client_is_told_and_keeps_what_it_has_read(fleet, cut_by):
    client = fleet.start_api().client()
    old = fleet.join_worker(step_seconds=0.02, finish_seconds=0.5 if "finish" in cut_by else 600)
    stream = open_stream(client, 0, 8000)
    chunks = [next(stream) for _ in range(5)]
    fleet.join_worker(weights=1)
    old.terminate()
    if "Ctrl-C" in cut_by:
        wait_for(lambda: "finishing" in old.log, "the drain")
        os.kill(old.pid, signal.SIGINT)
    assert old.wait() == 0

    job_id = stream.response.headers["x-job-id"]
    reason = wait_for(lambda: fleet.job(job_id).get("waiting_reason"), "the reason")
    assert reason["code"] == "model_changed" and fleet.name_of(0) in reason["message"]
    strand(fleet)
    with pytest.raises(openai.APIError, match=fleet.name_of(0)):
        chunks.extend(stream)
    assert read_stream(chunks)[0] == fleet.name_of(0)


def test_a_stranded_batch_row_starts_again_on_the_new_weights(fleet):
    client = fleet.start_api().client()
    start_chores(fleet)
    old = fleet.join_worker(step_seconds=0.05, lease_seconds=1)
    body = {"prompt": "On", "max_tokens": 400, "seed": 1, "temperature": 1}
    batch = start_batch(client, [row(name, url=COMPLETIONS, **body) for name in "ab"], COMPLETIONS)
    wait_for(lambda: old.metric("tokenmill_generation_tokens_total") > 10, "tokens")
    old.kill()
    fleet.join_worker(weights=1)
    strand(fleet)
    batch = wait_for_batch(client, batch)
    assert (batch.request_counts.completed, batch.usage.output_tokens) == (2, 800)
    calm = fleet.finish(fleet.submit(body))["result"]
    for line in read_file(client, batch.output_file_id):
        reply = line["response"]["body"]
        assert (reply["system_fingerprint"], reply["choices"]) == (
            fleet.name_of(1),
            calm["choices"],
        )


def test_a_job_continues_across_weights_if_asked_and_names_both(fleet):
    fleet.start_api()
    old = fleet.join_worker(step_seconds=0.05)
    job_id = fleet.submit({"prompt": "On", "max_tokens": 500})
    fleet.wait_for_tokens(job_id, 3)
    fleet.join_worker(weights=1, continue_across_weights=True)
    old.terminate()
    assert old.wait() == 0 and "finishing" not in old.log
    result = fleet.finish(job_id)["result"]
    assert result["system_fingerprint"] == f"{fleet.name_of(0)}+{fleet.name_of(1)}"
    assert result["usage"]["completion_tokens"] == 500


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 2}),
        ("/v1/completions", {"prompt": "Hi there", "max_tokens": 0, "echo": True, "logprobs": 1}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
        ),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}),
    ],
)
def test_every_kind_of_reply_names_its_weights(scripted, url, body):
    assert scripted.http.post(url, json=body).json()["system_fingerprint"] == scripted.name_of(0)
