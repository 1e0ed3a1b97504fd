"""Workers that stay alive and fail their jobs, and jobs that are suspected of killing workers."""

import pytest

from harness import MODEL, scripted
from harness.fleet import read_events
from harness.processes import BROKEN
from harness.waiting import wait_for, wait_for_equal
from tests.api.batches.rig import answers, row, start_batch, start_chores, wait_for_batch
from tests.support.plugins import BoostArguments
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.plugins import Plugin


def create_broken(card):
    def process(logits, rows):
        raise OSError("a file that only this machine lacks")

    return process


boost = Plugin(BoostArguments, f"{__name__}:create_broken")


def test_a_worker_whose_every_forward_pass_raises_passes_its_jobs_on_and_leaves(fleet):
    fleet.start_api()
    body = {"prompt": "On", "max_tokens": 8, "seed": 1}
    job_ids = [fleet.submit(body) for _ in range(100)]
    fleet.start_worker(max_batch=2, step_seconds=0.01)
    broken = fleet.start_worker(max_batch=64, is_broken=True)
    results = [fleet.finish(job_id)["result"]["choices"] for job_id in job_ids]
    assert results == [fleet.finish(fleet.submit(body))["result"]["choices"]] * 100
    assert broken.wait() == 1 and broken.pid not in fleet.live_workers()
    assert "has left the fleet" in broken.log and BROKEN in broken.log


def test_broken_workers_one_after_another_fail_no_job(fleet):
    fleet.start_api(max_attempts=2)
    job_ids = [fleet.submit({"prompt": "On", "max_tokens": 2}) for _ in range(3)]
    for _ in range(3):
        assert fleet.start_worker(is_broken=True, lease_seconds=1).wait() == 1
    fleet.start_worker()
    assert {fleet.finish(job_id)["status"] for job_id in job_ids} == {"completed"}


def test_a_worker_drains_and_leaves_if_others_complete_the_jobs_that_it_keeps_failing(fleet):
    sound = ["tests.support.plugins:boost"]
    fleet.start_api(logits_processor=sound)
    sick = fleet.start_worker(logits_processor=[f"{__name__}:boost"], step_seconds=0.02)
    fleet.wait_for_tokens(its_own := fleet.submit({"prompt": "On", "max_tokens": 8000}))
    fleet.start_worker(logits_processor=sound, max_batch=1, weights=1)
    wait_for_equal(lambda: len(fleet.live_workers()), 2, "both workers")
    body = {"prompt": "On", "max_tokens": 2, "logits_processor_args": {"boost": {"token_id": 99}}}

    def is_draining():
        assert fleet.finish(fleet.submit(body))["status"] == "completed"
        return fleet.live_workers()[sick.pid]["is_draining"]

    wait_for(is_draining, "the worker to fall sick")
    fleet.wait_for_tokens(its_own, fleet.job(its_own)["progress"]["generated_tokens"] + 5)
    fleet.http.post(f"/v1/jobs/{its_own}/cancel")
    assert sick.wait() == 1
    assert "other workers then completed" in sick.log and "processor_failed" in sick.log


def test_a_choice_that_always_fails_is_not_retried_for_as_long_as_another_goes_on(fleet):
    fleet.start_api(max_attempts=3)
    worker = fleet.start_worker()
    job = fleet.finish(fleet.submit({"prompt": ["Sound", scripted.NAN], "max_tokens": 200}))
    assert (job["error"]["code"], worker.log.count("met a fault")) == ("invalid_logits", 3)


def test_a_suspect_that_would_get_no_place_does_not_close_a_worker_to_a_higher_lane(fleet):
    http = fleet.start_api().http
    worker = fleet.start_worker(max_batch=4, step_seconds=0.02)
    wide = {"prompt": "On", "n": 4, "max_tokens": 8000, "stream": True}
    with http.stream("POST", "/v1/completions", json=wide) as response:
        events = read_events(response)
        next(events)
        worker.freeze()
        suspect = fleet.submit({"prompt": "Sound", "max_tokens": 2})
        fleet.store.client.hset(pool_key(fleet.pool, Kind.JOB, suspect), "strikes", 2)
        worker.thaw()
        assert http.post("/v1/completions", json={"prompt": "Now", "max_tokens": 2}).is_success
        assert fleet.job(suspect)["status"] == "queued"
    assert fleet.finish(suspect)["status"] == "completed"


def test_requests_that_fail_everywhere_fail_alone_and_drive_no_worker_out(fleet):
    fleet.start_api()
    workers = [fleet.start_worker() for _ in range(2)]
    prompts = [scripted.RAISE, scripted.NAN, "Sound"] * 10
    job_ids = [fleet.submit({"prompt": prompt, "max_tokens": 2}) for prompt in prompts]
    codes = [(fleet.finish(job_id)["error"] or {}).get("code") for job_id in job_ids]
    assert codes == ["model_error", "invalid_logits", None] * 10
    assert all(worker.is_alive for worker in workers)


@pytest.mark.slow
def test_batch_rows_under_suspicion_displace_no_stream(fleet):
    client, store = fleet.start_api().client(), fleet.store.client
    start_chores(fleet, batch_window=200)
    names = [f"row {number}" for number in range(200)]
    batch = start_batch(client, [row(name) for name in names])
    wait_for_equal(fleet.unfinished, 200, "the rows")
    waiting = pool_key(fleet.pool, Kind.WAITING, "batch")
    for _ in range(2):
        doomed = fleet.start_worker(max_batch=256, step_seconds=1, lease_seconds=0.5)
        wait_for_equal(lambda: store.zcard(waiting), 0, "the claims")
        doomed.kill()
        wait_for_equal(lambda: store.zcard(waiting), 200, "the rows to come back")
    rows = store.zrange(waiting, 0, -1)
    assert {store.hget(pool_key(fleet.pool, Kind.JOB, each), "strikes") for each in rows} == {"2"}

    body = {"model": MODEL, "prompt": "On", "max_tokens": 8000, "stream": True}
    with fleet.http.stream("POST", "/v1/completions", json=body) as response:
        job = pool_key(fleet.pool, Kind.JOB, response.headers["x-job-id"])
        fleet.start_worker(step_seconds=0.002)
        events = read_events(response)
        next(events)
        lease = store.hget(job, "lease")
        wait_for(lambda: next(events) and store.zcard(waiting) < 100, "half of the suspects")
        assert lease and store.hget(job, "lease") == lease
    assert answers(client, wait_for_batch(client, batch)) == [(name, name) for name in names]
