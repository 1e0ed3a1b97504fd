"""Whole fleets on stores as they are hosted: under an ACL, behind one address, and full."""

import pytest
from redis import ReadOnlyError

from harness.fleet import Fleet, read_events
from harness.redis_server import RedisServer
from harness.waiting import wait_for, wait_for_equal
from tests.api.batches.rig import answers, row, run_batch, start_chores
from tests.fleet.promotion import HELLO, check_handover
from tests.support.observing import Scrape
from tests.support.servers import CURRENT_REDIS, DOCUMENTED_RULES, OneAddress, add_user, installed
from tokenmill_api.chores.connection import connect
from tokenmill_ops.store import bundled_server

SERVERS = [pytest.param(bundled_server(), id="bundled"), CURRENT_REDIS]


@pytest.mark.parametrize("program", SERVERS)
def test_the_documented_user_runs_a_job_and_a_batch_and_a_full_store_is_ready(
    tmp_path, card, program
):
    with (
        RedisServer(tmp_path / "store", server=installed(program)) as server,
        Fleet(tmp_path, card, redis_url=add_user(server, DOCUMENTED_RULES)) as fleet,
    ):
        worker = fleet.start_worker(wait=False, step_seconds=0.005)
        chores = start_chores(fleet, wait=False)
        api = fleet.start_api()
        assert api.http.post("/v1/completions", json=HELLO).is_success
        batch = run_batch(api.client(), [row("a")], extra_headers={"Idempotency-Key": "a"})
        assert answers(api.client(), batch) == [("a", "a")]
        for process in (api, worker, chores):
            assert "WARNING" not in process.log and "Traceback" not in process.log
        # rq asks for its own address, and does without.
        assert {entry["object"] for entry in server.client.acl_log()} <= {
            "config|get",
            "client|list",
        }

        job_id = fleet.submit(HELLO | {"max_tokens": 60, "ignore_eos": True, "stream": True})
        server.client.config_set("maxmemory", 1)
        with api.http.stream("GET", f"/v1/jobs/{job_id}/events") as reply:
            assert list(read_events(reply))[-1][1] == "[DONE]"
        assert api.http.post("/v1/completions", json=HELLO).status_code == 429
        assert api.http.get("/ready").status_code == 200
        scrape = Scrape(api.port)
        assert scrape.total("store_up") == scrape.total("store_memory_limit_bytes") == 1
        used_bytes = server.client.info("memory")["used_memory"]
        assert scrape.total("store_memory_used_bytes", node="primary") == pytest.approx(
            used_bytes, rel=0.5
        )


def test_a_stream_outlives_a_failover_behind_one_address(tmp_path, tmp_path_factory, card):
    with (
        OneAddress(tmp_path_factory.mktemp("pair")) as pair,
        Fleet(tmp_path, card, redis_url=pair.url) as fleet,
        connect(pair.url) as rq_connection,
    ):
        worker = fleet.start_worker(step_seconds=0.01, wait=False)
        api = fleet.start_api()
        wait_for(worker.is_ready, "the worker")

        def fault():
            pair.promote()
            assert api.http.get("/ready").status_code == 503
            assert Scrape(api.port).total("store_up") == 0
            with pytest.raises(ReadOnlyError):
                rq_connection.pipeline().set("rq:a", 1).execute()
            pair.lead_to(pair.new)
            assert rq_connection.pipeline().set("rq:a", 1).execute() == [True]

        check_handover(fleet, fault, pair.new)
        wait_for_equal(lambda: len(pair.old.client.client_list()), 1, "the fleet to leave")
