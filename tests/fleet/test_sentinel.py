"""A real sentinel promotes a real replica, under a running fleet."""

from contextlib import contextmanager

import openai
import pytest

from harness.cluster import PASSWORD, is_primary, wait_for_replica
from harness.fleet import Fleet
from harness.waiting import wait_for, wait_for_at_most, wait_for_equal
from tests.fleet.promotion import ENDLESS, HELLO, check_handover
from tests.support.replication import SENTINEL_PASSWORD, SERVICE, SentinelGroup
from tokenmill.broker.store import check_store
from tokenmill.errors import StartupError
from tokenmill_ops.store import bundled_server


@contextmanager
def running(folder, card, server=None):
    with SentinelGroup(folder, server) as group, Fleet(folder, card, redis_url=group.url) as fleet:
        worker = fleet.start_worker(step_seconds=0.01, wait=False)
        fleet.start_api()
        wait_for(worker.is_ready, "the worker")
        yield group, fleet


def test_a_stream_outlives_its_primary(tmp_path, card):
    with running(tmp_path, card) as (group, fleet):

        def fault():
            group.primary.kill()
            assert fleet.http.get("/ready").status_code == 503
            group.notice_failures()

        check_handover(fleet, fault, group.replica)
        assert list(group.replica.client.info("keyspace")) == ["db1"]


def test_the_fleet_leaves_a_primary_that_was_replaced_and_does_not_know(tmp_path, card):
    with running(tmp_path, card, bundled_server()) as (group, fleet):
        group.primary.client.execute_command("ACL", "SETUSER", "default", "-replicaof", "-slaveof")
        group.order_promotion()
        group.wait_for_promotion()
        wait_for_equal(lambda: len(group.replica.client.pubsub_shardchannels()), 1, "the worker")
        wait_for_at_most(group.primary.client.client_list, 3, "the fleet to leave")
        assert is_primary(group.primary)
        assert fleet.http.post("/v1/completions", json=HELLO).is_success


def test_what_the_replica_never_got_is_generated_again_or_reported_lost(tmp_path, card):
    with running(tmp_path, card) as (group, fleet):
        complete = fleet.client().completions.create
        request = ENDLESS | {"max_tokens": 100, "seed": 3, "stream": True}
        fleet.workers[0].freeze()
        rewound = complete(**request)
        wait_for_replica(group.primary)
        group.replica.client.config_set("masterauth", "wrong")
        group.replica.client.client_kill_filter(_type="master")
        lost = complete(**ENDLESS, stream=True)
        fleet.workers[0].thaw()
        seen = [next(rewound) for _ in range(10)]
        next(lost)

        group.order_promotion()
        group.primary.kill()

        with pytest.raises(openai.APIError) as failure:
            list(lost)
        assert failure.value.code == "job_lost"
        assert fleet.http.get(f"/v1/jobs/{lost.response.headers['x-job-id']}").status_code == 404
        texts = [chunk.choices[0].text for chunk in (*seen, *rewound)]
        assert texts == [chunk.choices[0].text for chunk in complete(**request)]


def test_a_wrong_url_is_refused_with_its_cause_and_without_its_passwords(tmp_path):
    with SentinelGroup(tmp_path) as group:
        check_store(group.url)
        for url, cause in [
            (group.url.replace(SERVICE, "other"), "No master found for 'other'"),
            (group.url.replace(SENTINEL_PASSWORD, "hush"), rf":{group.sentinel.port} - .*invalid"),
            (group.url.replace(PASSWORD, "hush"), "invalid username-password"),
            (group.url.replace(f"/{SERVICE}/1", ""), "HOSTS/SERVICE"),
            (group.url + "&colour=blue", "not valid"),
            (group.sentinel.url.replace("//", f"//:{SENTINEL_PASSWORD}@"), "is a sentinel"),
        ]:
            with pytest.raises(StartupError, match=cause) as refusal:
                check_store(url)
            assert "hush" not in str(refusal.value)
