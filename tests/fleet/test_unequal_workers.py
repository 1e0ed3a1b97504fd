"""Workers that differ in their plugins, their configs and their sizes."""

import subprocess
import sys

import pytest

from harness import MODEL
from harness.waiting import wait_for_equal
from harness.weights import copy_model
from tests.api.batches.rig import COMPLETIONS, row, start_batch, start_chores, wait_for_batch
from tests.support.unserved import wait_longer

DRY = {"prompt": "On", "max_tokens": 4, "logits_processor_args": {"dry": {"multiplier": 1.0}}}


def prompt_of(length, first=100):
    return [first, *range(1000, 999 + length)]


def statuses(fleet, job_ids):
    return [fleet.job(job_id)["status"] for job_id in job_ids]


def test_a_worker_whose_config_was_saved_by_another_transformers_matches(fleet, card, tmp_path):
    copy = copy_model(card, tmp_path / "copy", transformers_version="9.9.9")
    fleet.start_api()
    fleet.start_worker(model=f"{MODEL}={copy}")
    assert fleet.finish(fleet.submit({"prompt": "Hi", "max_tokens": 2}))["status"] == "completed"
    assert "another config" not in fleet.api.log


def test_jobs_avoid_a_worker_that_lacks_their_plugin(fleet):
    fleet.start_api(logits_processor=["dry"])
    plain = fleet.start_worker(max_batch=64)
    fleet.start_worker(logits_processor=["dry"], max_batch=4)
    job_ids = [fleet.submit(DRY) for _ in range(300)]
    assert {fleet.finish(job_id)["status"] for job_id in job_ids} == {"completed"}
    assert "job job_" not in plain.log


def test_a_job_that_nobody_can_run_says_why_in_its_record_the_status_and_the_log(fleet):
    api = fleet.start_api(logits_processor=["dry"])
    job_id, why = fleet.submit(DRY), "No live worker offers the logits processor dry."

    def reason():
        return fleet.job(job_id).get("waiting_reason", {}).get("code")

    wait_for_equal(reason, "no_worker", "the reason")
    fleet.start_worker()
    wait_for_equal(reason, "processor_missing", "the reason")
    assert fleet.job(job_id)["waiting_reason"]["message"] == why
    status = [sys.executable, "-m", "tokenmill_ops", "status", f"--url={api.url}"]
    assert why in " ".join(subprocess.check_output(status, text=True).split())
    assert api.log.count(why) == 1
    assert fleet.finish(fleet.submit({"prompt": "Behind it", "max_tokens": 1}))["result"]

    fleet.start_worker(logits_processor=["dry"])
    job = fleet.finish(job_id)
    assert job["status"] == "completed" and "waiting_reason" not in job


def test_a_cache_that_is_nine_tenths_full_of_cached_conversations_claims_no_more(fleet):
    fleet.start_api()
    worker = fleet.start_worker(kv_cache_tokens=8000, max_step_tokens=2048, step_seconds=0.1)

    def converse(numbers, max_tokens):
        bodies = [{"prompt": prompt_of(1800, n), "max_tokens": max_tokens} for n in numbers]
        return [fleet.submit(body) for body in bodies]

    for job_id in converse(range(100, 104), 1):
        fleet.finish(job_id)
    running = converse(range(100, 104), 190)
    for job_id in running:
        fleet.wait_for_tokens(job_id)
    assert worker.metric("tokenmill_prefix_cache_hits_total") > 4 * 1700
    arriving = converse(range(104, 108), 1)
    fleet.wait_for_tokens(running[-1], fleet.job(running[-1])["progress"]["generated_tokens"] + 12)
    assert statuses(fleet, running + arriving) == ["in_progress"] * 4 + ["queued"] * 4
    assert sum(queue["waiting"] for queue in fleet.http.get("/v1/fleet").json()["queues"]) == 4

    for job_id in running:
        fleet.http.post(f"/v1/jobs/{job_id}/cancel")
    assert {fleet.finish(job_id)["status"] for job_id in arriving} == {"completed"}


def test_jobs_that_share_a_long_prefix_run_together_in_a_cache_for_three(fleet):
    fleet.start_api()
    fleet.start_worker(kv_cache_tokens=6000, max_step_tokens=2048, step_seconds=0.1)
    job_ids = [fleet.submit({"prompt": prompt_of(1800), "max_tokens": 2000}) for _ in range(6)]
    fleet.wait_for_tokens(job_ids[-1])
    assert statuses(fleet, job_ids) == ["in_progress"] * 6


def test_a_small_worker_runs_the_jobs_behind_a_prompt_that_waits_for_a_large_one(fleet):
    fleet.start_api()
    fleet.start_worker(max_batch=1, step_seconds=0.05)
    fleet.wait_for_tokens(busy := fleet.submit({"prompt": "On", "max_tokens": 8000}))
    fleet.start_worker(kv_cache_tokens=2048)
    long = fleet.submit({"prompt": prompt_of(3000), "max_tokens": 2})
    short = [fleet.submit({"prompt": "Hi", "max_tokens": 2}) for _ in range(5)]
    assert {fleet.finish(job_id)["status"] for job_id in short} == {"completed"}
    assert statuses(fleet, [busy, long]) == ["in_progress", "queued"]
    fleet.http.post(f"/v1/jobs/{busy}/cancel")
    assert fleet.finish(long)["status"] == "completed"


@pytest.mark.parametrize("flag", ["kv_cache_tokens", "max_model_len"])
def test_a_small_fleet_says_what_fits_refuses_more_and_ends_a_reply_there(fleet, flag):
    http = fleet.start_api().http
    fleet.join_worker(**{flag: 2048})
    assert http.get("/v1/models").json()["data"][0]["max_model_len"] == 2048

    refusal = http.post("/v1/completions", json={"prompt": prompt_of(3000)})
    error = refusal.json()["error"]
    assert (refusal.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "2048" in error["message"] and "3000" in error["message"]

    chat = {"messages": [{"role": "user", "content": "apple " * 1800}]}
    reply = http.post("/v1/chat/completions", json=chat).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == (
        "length",
        2048,
    )


@pytest.mark.parametrize(
    ("length", "max_tokens", "kept"), [(500, 28, 100), (9, 4096, 9), (500, 4096, 127)]
)
def test_a_prompt_is_truncated_to_what_fits_the_fleet(fleet, length, max_tokens, kept):
    http = fleet.start_api().http
    fleet.join_worker(max_model_len=128)
    body = {"prompt": prompt_of(length), "max_tokens": max_tokens, "truncate_prompt_tokens": -1}
    assert http.post("/v1/completions", json=body).json()["usage"]["prompt_tokens"] == kept


@pytest.mark.parametrize("had_a_large_worker", [False, True])
@pytest.mark.slow
def test_a_long_batch_row_is_refused_unless_a_larger_worker_may_be_back(fleet, had_a_large_worker):
    client = fleet.start_api().client()
    for size in (2048, 8192)[: 1 + had_a_large_worker]:
        fleet.join_worker(kv_cache_tokens=size)
    start_chores(fleet)
    if had_a_large_worker:
        fleet.workers[1].terminate()
        fleet.workers[1].wait()
    rows = [row("long", url=COMPLETIONS, prompt=prompt_of(3000), max_tokens=1)]
    batch = start_batch(client, rows, COMPLETIONS)
    if had_a_large_worker:
        fleet.wait_for_unserved()
        fleet.start_worker()
    counts = wait_for_batch(client, batch).request_counts
    assert (counts.completed, counts.failed) == ((1, 0) if had_a_large_worker else (0, 1))


def test_a_prompt_accepted_before_any_worker_is_refused_once_they_are_too_small(fleet):
    fleet.start_api()
    job_id = fleet.submit({"prompt": prompt_of(3000)})
    fleet.start_worker(kv_cache_tokens=2048)
    fleet.wait_for_unserved()
    wait_longer(fleet.store, fleet.pool, 600)
    assert fleet.finish(job_id)["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("more", [{}, {"n": 2, "stop": [" the apple pie"], "logprobs": 1}])
def test_a_growing_job_moves_to_a_larger_worker_and_completes(fleet, more):
    fleet.start_api()
    small = fleet.start_worker(kv_cache_tokens=2048, step_seconds=0.005)
    body = {"prompt": prompt_of(1900), "max_tokens": 400, "seed": 3} | more
    job_id = fleet.submit(body)
    fleet.wait_for_tokens(job_id)
    small.freeze()
    fleet.start_worker()
    wait_for_equal(lambda: len(fleet.live_workers()), 2, "both workers")
    small.thaw()
    moved = fleet.finish(job_id)
    assert small.metric("tokenmill_generation_tokens_total") >= 148
    assert moved["attempts"] == 1
    assert moved["result"]["usage"]["completion_tokens"] == 400 * body.get("n", 1)
    small.terminate()
    small.wait()
    assert moved["result"]["choices"] == fleet.finish(fleet.submit(body))["result"]["choices"]
