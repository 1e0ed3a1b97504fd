"""A store of format 1 stays readable. jobs_1.json is a dump of one, and is never rewritten."""

import json
from pathlib import Path

from tokenmill.broker.keys import Kind, pool_key

DUMP = json.loads(Path(__file__).with_name("jobs_1.json").read_text())


def restore(fleet):
    store = fleet.store.client
    for key, dumped in DUMP["keys"].items():
        if dumped["type"] == "hash":
            store.hset(key, mapping=dumped["value"])
        elif dumped["type"] == "zset":
            store.zadd(key, dumped["value"])
        else:
            if ":queue:" in key:
                store.xgroup_create(key, "workers", 0, mkstream=True)
            for entry_id, fields in dumped["value"].items():
                store.xadd(key, fields, entry_id)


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
    record = json.loads(fleet.store.client.hget(key, "record")) | {"version": 2}
    fleet.store.client.hset(key, "record", json.dumps(record))
    fleet.start_worker()
    assert fleet.finish(newer)["error"]["code"] == "unreadable_job"
    assert fleet.finish(usual)["status"] == "completed"
