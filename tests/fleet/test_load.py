"""Hang-ups, lanes, limits, and the return to the baseline."""

import asyncio
import json
import socket
from functools import partial

import httpx
import psutil
import pytest

from harness.waiting import wait_for, wait_for_at_most, wait_for_empty, wait_for_equal
from tokenmill.broker.keys import Kind, pool_key

ENDLESS = {"prompt": "On and on", "max_tokens": 8000}


def send_and_hold(api, body, headers=""):
    """A raw connection, so that the test decides when it is read and closed."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", api.port))
    content = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-length: {len(content)}\r\n"
    connection.sendall(f"{head}{headers}\r\n{content}".encode())
    return connection


def only_job(fleet):
    [job] = wait_for(lambda: fleet.http.get("/v1/jobs").json()["data"])
    return job["id"]


def wake_channel(fleet):
    [worker] = wait_for(lambda: fleet.http.get("/v1/fleet").json()["workers"])
    return pool_key(fleet.pool, Kind.WAKE, worker["id"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_job_and_frees_its_blocks(fleet, stream):
    fleet.start_api()
    worker = fleet.start_worker(step_seconds=0.02)
    with send_and_hold(fleet.api, ENDLESS | {"stream": stream, "n": 2}):
        job_id = only_job(fleet)
        fleet.wait_for_tokens(job_id, 4)
        assert worker.metric("tokenmill_kv_cache_usage_perc") > 0
    assert fleet.finish(job_id)["status"] == "cancelled"
    # Not from the log, which for a blocking request is up to a heartbeat behind.
    at_the_ending = worker.metric("tokenmill_generation_tokens_total")
    wait_for_equal(lambda: worker.metric("tokenmill_kv_cache_usage_perc"), 0, "a free cache")
    assert worker.metric("tokenmill_generation_tokens_total") - at_the_ending <= 2 * 10


def test_a_job_cancelled_while_no_worker_runs_is_never_prefilled(fleet):
    fleet.start_api()
    with send_and_hold(fleet.api, ENDLESS):
        abandoned = only_job(fleet)
    assert fleet.finish(abandoned)["status"] == "cancelled"
    cancelled = fleet.http.post(f"/v1/jobs/{fleet.submit(ENDLESS)}/cancel").json()
    assert (cancelled["status"], cancelled["attempts"]) == ("cancelled", 0)

    worker = fleet.start_worker()
    fleet.finish(fleet.submit({"prompt": [1, 2, 3], "max_tokens": 1}))
    assert worker.metric("tokenmill_prompt_tokens_total") == 3


def test_a_hang_up_never_cancels_a_keyed_request(fleet):
    fleet.start_api()
    body = {"prompt": "Keep me", "max_tokens": 5}
    with send_and_hold(fleet.api, body, "idempotency-key: k\r\n"):
        job_id = only_job(fleet)
    fleet.start_worker()
    again = fleet.http.post("/v1/completions", json=body, headers={"idempotency-key": "k"})
    assert (again.status_code, again.headers["x-job-id"]) == (200, job_id)


def test_a_client_that_does_not_read_delays_nobody_and_loses_nothing(fleet):
    fleet.start_api()
    fleet.start_worker()
    # About 10 MB of events, far more than the socket's buffers hold.
    body = {"prompt": "Much", "max_tokens": 500, "n": 24, "logprobs": 20, "stream": True}
    with send_and_hold(fleet.api, body, "connection: close\r\n") as slow:
        assert fleet.finish(only_job(fleet))["status"] == "completed"
        assert fleet.http.post("/v1/completions", json={"prompt": "Quick"}).is_success
        received = slow.makefile("rb").read()
    assert received.count(b'"token_logprobs":[-') == 500 * 24
    assert b"data: [DONE]" in received


def test_interactive_work_displaces_background_work_which_loses_nothing(fleet):
    fleet.start_api()
    fleet.start_worker(step_seconds=0.02, max_batch=2)
    bodies = [{"prompt": f"Job {i}", "max_tokens": 120, "seed": i} for i in range(2)]
    job_ids = [fleet.submit(body) for body in bodies]
    for job_id in job_ids:
        fleet.wait_for_tokens(job_id)
    urgent = fleet.http.post("/v1/completions", json={"prompt": "Now", "max_tokens": 3})
    urgent_end = fleet.job(urgent.headers["x-job-id"])["ended_at"]
    jobs = [fleet.finish(job_id) for job_id in job_ids]

    fleet.workers[0].terminate()
    fleet.start_worker()
    for job, body in zip(jobs, bodies, strict=True):
        assert job["ended_at"] > urgent_end and job["attempts"] == 1
        assert job["result"]["choices"] == fleet.finish(fleet.submit(body))["result"]["choices"]


def test_a_new_worker_gets_a_share_of_a_backlog(fleet):
    fleet.start_api()
    fleet.start_worker(step_seconds=0.05, max_batch=4)
    for _ in range(12):
        fleet.submit(ENDLESS)
    fleet.start_worker(step_seconds=0.05, max_batch=4)

    def running():
        return [worker["running_jobs"] for worker in fleet.http.get("/v1/fleet").json()["workers"]]

    wait_for_equal(running, [4, 4], "both workers to be full")
    background = fleet.http.get("/v1/fleet").json()["queues"][1]
    assert (background["unfinished"], background["waiting"]) == (12, 4)


def test_jobs_that_outgrow_a_workers_cache_move_to_an_idle_worker(fleet):
    fleet.start_api()
    fleet.start_worker(step_seconds=0.005, kv_cache_tokens=1200)
    job_ids = [fleet.submit({"prompt": str(i), "max_tokens": 1100}) for i in range(8)]
    wait_for(lambda: all(fleet.job(job_id)["attempts"] for job_id in job_ids))
    spare = fleet.start_worker()
    wait_for(
        lambda: spare.metric("tokenmill_generation_tokens_total") > 1000, "a share of the work"
    )


def test_a_refusal_does_not_use_up_an_idempotency_key(fleet):
    fleet.start_api(max_queued_jobs=1)
    fleet.submit(ENDLESS)
    job = {"url": "/v1/completions", "body": ENDLESS}
    assert (
        fleet.http.post("/v1/jobs", json=job, headers={"idempotency-key": "k"}).status_code == 429
    )
    wait_for_empty(lambda: fleet.store.client.keys("*idempotency*"), "the key to lapse")


def test_past_a_limit_requests_get_429_and_accepted_work_completes(fleet):
    fleet.start_api(max_queued_jobs=2)
    short = {"url": "/v1/completions", "body": {"prompt": "Hello", "max_tokens": 3}}
    job_ids = [fleet.submit(short["body"]) for _ in range(2)]
    queue_full = fleet.http.post("/v1/jobs", json=short)
    fleet.store.client.config_set("maxmemory", 1)
    store_full = fleet.http.post("/v1/completions", json=short["body"])
    for refusal, code in ((queue_full, "queue_full"), (store_full, "store_full")):
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, code)
        assert int(refusal.headers["retry-after"]) > 0
    fleet.start_worker()
    assert [fleet.finish(job_id)["status"] for job_id in job_ids] == ["completed"] * 2


def test_deadlines_hold_with_no_worker(fleet):
    fleet.start_api(deadline_seconds=0.3)
    assert fleet.finish(fleet.submit(ENDLESS, deadline_seconds=0.1))["status"] == "expired"
    blocking = fleet.http.post("/v1/completions", json=ENDLESS)
    assert (blocking.status_code, blocking.json()["error"]["code"]) == (504, "deadline_exceeded")


@pytest.mark.slow
async def test_an_idle_worker_and_dropped_streams_leave_no_error_and_no_connection(fleet):
    fleet.start_api()
    worker = fleet.start_worker(step_seconds=0.005)
    store, process = fleet.store.client, psutil.Process(fleet.api.pid)
    await asyncio.sleep(12)

    async def stream(client, is_dropped):
        body = {"prompt": "Go", "max_tokens": 8000 if is_dropped else 10, "stream": True}
        async with client.stream("POST", "/v1/completions", json=body) as response:
            async for line in response.aiter_lines():
                if line and is_dropped:
                    return "dropped"
                if line == "data: [DONE]":
                    return "done"
        return "cut"

    def connections_of(pid):
        sockets = psutil.Process(pid).net_connections()
        return [each for each in sockets if each.raddr and each.raddr.port == fleet.store.port]

    of_api, of_worker = (partial(connections_of, each.pid) for each in (fleet.api, worker))
    baseline = len(of_api()), len(of_worker()), process.num_fds()
    assert all(baseline)
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=fleet.api.url, limits=limits, timeout=90) as client:
        ends = await asyncio.gather(*(stream(client, i % 2) for i in range(150)))
    assert ends == ["done", "dropped"] * 75
    wait_for_equal(fleet.unfinished, 0, "the queues to empty")
    wait_for_equal(store.pubsub_shardchannels, [wake_channel(fleet)], "only the wake channel")
    wait_for_at_most(of_api, baseline[0], "the front end's connections")
    # Beside an exchange, a worker may at once ask why a job has gone, and which server it is on.
    wait_for_at_most(of_worker, baseline[1] + 2, "the worker's connections")
    wait_for_at_most(process.num_fds, baseline[2], "open files")
    for log in (worker.log, fleet.api.log):
        assert "WARNING" not in log and "ERROR" not in log


def test_after_retention_the_store_is_back_at_its_baseline(fleet):
    fleet.start_api(retention_seconds=1)
    fleet.start_worker()
    store = fleet.store.client

    def contents():
        return {*store.keys(), *(f"channel {name}" for name in store.pubsub_shardchannels())}

    # A worker subscribes on a connection of its own, which may come after its first heartbeat.
    wait_for_equal(store.pubsub_shardchannels, [wake_channel(fleet)], "the worker to subscribe")
    baseline = contents()

    for i in range(500):
        body = {
            "url": "/v1/completions",
            "body": {"prompt": "Hi", "max_tokens": 3 if i % 5 else 8000},
        }
        reply = fleet.http.post("/v1/jobs", json=body, headers={"idempotency-key": str(i)})
        job = reply.raise_for_status().json()
        if i % 5 == 0:
            fleet.http.post(f"/v1/jobs/{job['id']}/cancel")
        elif i % 50 == 1:
            fleet.finish(job["id"])
    assert set(store.keys()) - baseline

    accounts = [(Kind.COUNTS,), (Kind.USERS,), (Kind.USAGE, "default")]
    baseline |= {pool_key(fleet.pool, *parts) for parts in accounts}
    wait_for_equal(contents, baseline, "the baseline")
    for queue in store.keys("*:queue:*"):
        assert (store.xlen(queue), store.xpending(queue, "workers")["pending"]) == (0, 0)
    assert fleet.http.get(f"/v1/jobs/{job['id']}").status_code == 404
