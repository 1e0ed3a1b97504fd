"""What release 1 stored stays readable. The two dumps are its own work, and are never rewritten.

jobs_1.json has jobs of each kind. state_1.json, from tools/stored_state.py, has all else.
"""

import json
import time
from pathlib import Path

import pytest

from harness.waiting import wait_for
from tests.api.batches.rig import Receiver, answers, read_file, start_chores, wait_for_batch
from tokenmill.broker.keys import Kind, ledger_key, pool_key

DUMP = json.loads(Path(__file__).with_name("jobs_1.json").read_text())
STATE = json.loads(Path(__file__).with_name("state_1.json").read_text())
IDS = STATE["ids"]


def restore(fleet, dump=DUMP):
    store = fleet.store.client
    for key, dumped in dump["keys"].items():
        if dumped["type"] == "string":
            store.set(key, dumped["value"])
        elif dumped["type"] == "hash":
            store.hset(key, mapping=dumped["value"])
        elif dumped["type"] == "set":
            store.sadd(key, *dumped["value"])
        elif dumped["type"] == "zset":
            store.zadd(key, dumped["value"])
        else:
            if ":queue:" in key:
                store.xgroup_create(key, "workers", 0, mkstream=True)
            for entry_id, fields in dumped["value"].items():
                store.xadd(key, fields, entry_id)
    for name, content in dump.get("files", {}).items():
        (path := fleet.folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode())


@pytest.fixture
def upgraded(fleet):
    """The release's state, with the running batch's completion window moved to today."""
    restore(fleet, STATE)
    store, age = fleet.store.client, int(time.time()) - STATE["at"]
    store.hincrby(ledger_key(Kind.RECORD, IDS["running"]), "created_at", age)
    for job_id in store.zrange(deadlines := pool_key(fleet.pool, Kind.DEADLINES), 0, -1):
        store.zincrby(deadlines, age * 1000, job_id)
        store.hincrby(pool_key(fleet.pool, Kind.JOB, job_id), "deadline_ms", age * 1000)
    return fleet


def test_records_and_files_read_the_same_and_keys_find_their_requests(upgraded):
    http = upgraded.start_api().http
    assert {path: http.get(path).text for path in STATE["replies"]} == STATE["replies"]
    assert len(http.get("/v1/files").json()["data"]) == 5
    assert [each["path"] for each in STATE["keyed"]] == ["/v1/jobs", "/v1/batches", "/v1/batches"]
    for each in STATE["keyed"]:
        headers = {"idempotency-key": each["key"]}
        assert (
            http.post(each["path"], json=each["json"], headers=headers).json()["id"] == each["id"]
        )
    job = STATE["keyed"][0]
    other = job["json"] | {"body": {"prompt": "Another"}}
    assert (
        http.post("/v1/jobs", json=other, headers={"idempotency-key": job["key"]}).status_code
        == 409
    )


def test_a_running_batch_and_a_queued_response_go_on_and_every_event_is_sent(upgraded):
    with Receiver() as receiver:
        webhooks = [f"default:secret:{receiver.url}"]
        client = upgraded.start_api(webhooks=webhooks).client()
        batch = client.batches.retrieve(IDS["running"])
        done = batch.request_counts.completed
        assert batch.status == "in_progress" and 0 < done < 40
        upgraded.start_worker(wait=False)
        start_chores(upgraded, webhooks=webhooks)
        batch = wait_for_batch(client, batch)
        wait_for(lambda: len(set(receiver.events())) >= 5, "five events")

    assert answers(client, batch) == [(f"röw {n}", " apple" * (1 + n % 8)) for n in range(40)]
    assert (batch.status, batch.usage.output_tokens) == ("completed", 5 * sum(range(1, 9)))
    made_at = [
        line["response"]["body"]["created"] for line in read_file(client, batch.output_file_id)
    ]
    assert sum(at <= STATE["at"] for at in made_at) == done + 4, "with its window, none ran again"
    assert client.responses.retrieve(IDS["queued"]).output_text == " apple" * 3
    assert set(receiver.events()) == {
        ("job.completed", IDS["job"]),
        ("response.incomplete", IDS["response"]),
        ("batch.completed", IDS["batch"]),
        ("response.incomplete", IDS["queued"]),
        ("batch.completed", IDS["running"]),
    }


def test_ended_jobs_read_the_same_and_an_unfinished_one_goes_on(fleet):
    restore(fleet)
    fleet.start_api()
    assert {job_id: fleet.job(job_id)["result"] for job_id in DUMP["results"]} == DUMP["results"]
    assert fleet.job(DUMP["unfinished"])["progress"]["generated_tokens"] > 0
    fleet.start_worker()
    [choice] = fleet.finish(DUMP["unfinished"])["result"]["choices"]
    assert choice["text"] == "One two three four five six."


def test_a_job_of_a_newer_format_fails_alone_with_that_cause(fleet):
    fleet.start_api()
    newer, usual = (fleet.submit({"prompt": "Hello"}) for _ in range(2))
    key = pool_key(fleet.pool, Kind.JOB, newer)
    record = json.loads(fleet.store.client.hget(key, "record")) | {"version": 3}
    fleet.store.client.hset(key, "record", json.dumps(record))
    fleet.start_worker()
    assert fleet.finish(newer)["error"]["code"] == "unreadable_job"
    assert fleet.finish(usual)["status"] == "completed"
