"""A batch gives each row once, whatever is killed, frozen or lost on the way."""

import pytest

from harness.redis_server import RedisServer
from harness.waiting import wait_for, wait_for_empty, wait_for_equal
from tests.api.batches.rig import (
    answers,
    row,
    run_batch,
    start_batch,
    start_chores,
    stored_files,
    wait_for_batch,
)
from tokenmill.broker.keys import Kind, ledger_key, pool_key

ROWS = [row(str(number)) for number in range(400)]
ANSWERS = [(each["custom_id"], each["custom_id"]) for each in ROWS]


def wait_for_more(client, batch, rows=20):
    """Returns once more rows are done, and makes sure that the batch is still running."""
    wanted = client.batches.retrieve(batch.id).request_counts.completed + rows
    now = wait_for_batch(client, batch, lambda batch: batch.request_counts.completed >= wanted)
    assert now.status == "in_progress"


def check_exact(fleet, client, batch):
    batch = wait_for_batch(client, batch)
    assert (batch.status, batch.error_file_id) == ("completed", None)
    assert answers(client, batch) == ANSWERS
    assert batch.request_counts.to_dict() == {"total": 400, "completed": 400, "failed": 0}
    # A token for each digit, and EOS.
    assert batch.usage.output_tokens == sum(len(answer) + 1 for _, answer in ANSWERS)
    usage = client.get("/usage", cast_to=object)["data"]
    counted = [sum(each[name] for each in usage) for name in ("requests", "output_tokens")]
    assert counted == [400, batch.usage.output_tokens]
    wait_for_empty(lambda: job_keys(fleet), "the rows' jobs to be removed")


def job_keys(fleet):
    return fleet.store.client.keys(pool_key(fleet.pool, Kind.JOB, "*"))


def keys_of(fleet):
    return set(fleet.store.client.keys())


@pytest.mark.slow
def test_chores_a_worker_and_the_store_are_killed_and_chores_frozen(fleet):
    worker = fleet.start_worker(wait=False, step_seconds=0.02, lease_seconds=1)
    chores = start_chores(fleet, wait=False, batch_window=8)
    client = fleet.start_api().client()
    batch = start_batch(client, ROWS)

    wait_for_more(client, batch)
    chores.kill()
    worker.kill()
    fleet.store.restart()
    worker = fleet.start_worker(wait=False, step_seconds=0.02)
    chores = start_chores(fleet, batch_window=8)
    wait_for(lambda: fleet.http.get("/ready").is_success)
    wait_for_more(client, batch)

    fleet.store.restart()
    wait_for(lambda: fleet.http.get("/ready").is_success)
    wait_for_more(client, batch)

    leases = ledger_key(Kind.LEASES, "feed")
    wait_for(lambda: fleet.store.client.hget(leases, batch.id))
    chores.freeze()
    second = start_chores(fleet, batch_window=8)
    wait_for_more(client, batch)
    chores.thaw()
    fleet.start_worker(wait=False)
    check_exact(fleet, client, batch)

    for process in (chores, second):
        process.terminate()
    assert [(each.wait(), "Traceback" in each.log) for each in (chores, second)] == [(0, False)] * 2


def test_rqs_own_store_is_lost_and_the_rows_wait_for_a_first_worker(fleet, tmp_path):
    with RedisServer(tmp_path / "rq") as rq_store:
        chores = start_chores(fleet, wait=False, chores_redis_url=rq_store.url, batch_window=64)
        client = fleet.start_api().client()
        batch = start_batch(client, ROWS)
        wait_for_equal(fleet.unfinished, 64, "a full window")
        client.files.delete(batch.input_file_id)
        assert rq_store.client.keys("rq:*") and not fleet.store.client.keys("rq:*")

        rq_store.kill()
        chores.freeze()
        fleet.start_worker()
        wait_for_equal(fleet.unfinished, 0, "the queues to empty")
        # A job that has gone is run again.
        fleet.store.client.delete(job_keys(fleet)[0])
        chores.thaw()
        check_exact(fleet, client, batch)
        rq_store.restart(empty=True)
        assert run_batch(client, ROWS[:1]).status == "completed"
        assert rq_store.client.exists("rq:queues")


def test_rows_wait_for_chores_that_have_their_model(fleet):
    second = f"second={fleet.card.folder}"
    outdated = start_chores(fleet, wait=False)
    fleet.start_worker(wait=False, model=second)
    client = fleet.start_api(model=[fleet.model, second]).client()
    rows = [row("a", model="second"), row("typo", model="secnod"), row("b", model="second")]
    batch = start_batch(client, rows)
    batch = wait_for_batch(client, batch, lambda batch: batch.request_counts.failed)
    assert (batch.status, batch.request_counts.failed) == ("in_progress", 1)
    assert "rows for second wait for a chores process" in outdated.log

    start_chores(fleet, wait=False, model=[fleet.model, second])
    assert answers(client, wait_for_batch(client, batch)) == [("a", "a"), ("b", "b")]


def test_a_full_store_still_has_its_ended_rows_taken_out(fleet):
    start_chores(fleet, wait=False, batch_window=64)
    client = fleet.start_api().client()
    batch = start_batch(client, ROWS)
    wait_for_equal(fleet.unfinished, 64, "a full window")
    fleet.store.client.config_set("maxmemory", 1)
    fleet.start_worker(wait=False)
    wait_for_batch(client, batch, lambda batch: batch.request_counts.completed == 64)
    wait_for_empty(lambda: job_keys(fleet), "the rows' jobs to be removed")
    fleet.store.client.config_set("maxmemory", 0)
    check_exact(fleet, client, batch)


def test_a_batch_that_storage_keeps_failing_can_be_cancelled(fleet):
    client = fleet.start_api().client()
    batch = start_batch(client, ROWS)
    [body] = stored_files(fleet)
    body.unlink()
    body.mkdir()
    client.batches.cancel(batch.id)
    start_chores(fleet)
    batch = wait_for_batch(client, batch)
    assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_failed")


def test_everything_expires_back_to_the_baseline(fleet):
    fleet.start_worker(wait=False)
    chores = start_chores(fleet, wait=False)
    client = fleet.start_api(batch_retention_seconds=3).client()
    wait_for_equal(lambda: fleet.store.client.scard("rq:workers"), 9, "rq's workers")
    # A worker says that it is ready before it has made its own keys.
    kinds = (Kind.WORKERS, Kind.HEARTBEATS, Kind.ROOM)
    wait_for_empty(lambda: {pool_key(fleet.pool, k) for k in kinds} - keys_of(fleet), "its keys")
    wait_for_empty(lambda: fleet.store.client.keys("rq:*clean*"), "rq to have cleaned up")
    accounts = ledger_key(Kind.USERS), ledger_key(Kind.USAGE, "default")
    baseline = {*keys_of(fleet), *accounts, pool_key(fleet.pool, Kind.COUNTS)}

    expiry = {"anchor": "created_at", "seconds": 1}
    keyed = {"extra_headers": {"Idempotency-Key": "a"}}
    client.files.create(file=("a", b"a"), purpose="user_data", expires_after=expiry, **keyed)
    keyed = {"extra_headers": {"Idempotency-Key": "b"}}
    batch = run_batch(client, [row("a"), row("b", temperature=-1)], **keyed)
    assert batch.output_file_id and batch.error_file_id and stored_files(fleet)

    def is_new(key):
        return key not in baseline and not key.startswith("rq:queue")

    wait_for_empty(lambda: [*filter(is_new, keys_of(fleet)), *stored_files(fleet)], "the baseline")
    assert (client.files.list().data, client.batches.list().data) == ([], [])
    assert not list((fleet.folder / "data/files/scratch").iterdir())
    assert "Traceback" not in chores.log


@pytest.mark.parametrize("lost", ["input", "scratch"])
def test_a_batch_whose_files_are_gone_fails_with_that_cause(fleet, lost):
    client = fleet.start_api().client()
    batch = start_batch(client, ROWS)
    if lost == "input":
        start_chores(fleet, data_dir=fleet.folder / "another")
    else:
        start_chores(fleet, batch_window=4)
        wait_for_equal(fleet.unfinished, 4, "a full window")
        for path in stored_files(fleet):
            path.unlink()
        client.batches.cancel(batch.id)
    batch = wait_for_batch(client, batch)
    assert batch.status == "failed" and "in storage" in batch.errors.data[0].message
    assert fleet.unfinished() == 0
