"""What must hold when a pool's keys pass to another server, whatever made them."""

from harness import MODEL
from harness.waiting import wait_for
from tests.fleet.test_failover import stream_through, undisturbed
from tokenmill.broker.keys import Kind, pool_key

HELLO = {"model": MODEL, "prompt": "Hello", "max_tokens": 3}
ENDLESS = {"model": MODEL, "prompt": "Go", "max_tokens": 8000}


def check_handover(fleet, fault, heir):
    """`fault` happens in mid-stream, and leaves the pool on the server `heir`."""
    [worker] = (w["id"] for w in wait_for(lambda: fleet.http.get("/v1/fleet").json()["workers"]))
    with fleet.client().completions.create(**ENDLESS, stream=True) as bystander:
        next(bystander)
        chunks, job = stream_through(fleet, fault)
        assert job["status"] == "completed"
        # Without these subscriptions all would still work, but only at the pace of the timers.
        channels = (
            pool_key(fleet.pool, Kind.LOG, bystander.response.headers["x-job-id"]),
            pool_key(fleet.pool, Kind.WAKE, worker),
        )
        wait_for(lambda: all(n for _, n in heir.client.pubsub_shardnumsub(*channels)), "pub/sub")
    wait_for(lambda: fleet.http.get("/ready").is_success, "the front end to be ready")
    assert chunks == undisturbed(fleet)
    assert not any("Traceback" in each.log or "hush" in each.log for each in fleet.apis)
    assert not any("Traceback" in each.log or "hush" in each.log for each in fleet.workers)
