"""A real cluster spreads pools over its nodes, elects replicas and moves slots."""

import signal
from contextlib import contextmanager

import pytest

from harness.cluster import PASSWORD, Cluster, slot_of, tell
from harness.fleet import Fleet
from harness.redis_server import RedisServer
from harness.waiting import wait_for, wait_for_equal
from tests.fleet.promotion import HELLO, check_handover
from tokenmill.broker.keys import Kind, idempotency_key, pool_key, pool_prefix
from tokenmill.broker.store import check_store
from tokenmill.catalog import pool_for
from tokenmill.errors import StartupError
from tokenmill.jobs import DEFAULT_TENANT
from tokenmill_ops.store import bundled_server


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """For the tests that break no node."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.wait_until_up()
        yield cluster


@contextmanager
def running(folder, card, cluster):
    with Fleet(folder, card, redis_url=cluster.url) as fleet:
        worker = fleet.start_worker(step_seconds=0.01, wait=False)
        fleet.start_api()
        wait_for(worker.is_ready, "the worker")
        cluster.wait_until_up()
        yield fleet


def on_each_node(cluster, key_for):
    """For each primary, a name whose key it holds."""
    names = (f"name-{number}" for number in range(100))
    found = {cluster.first_owner(key_for(name)): name for name in names}
    assert len(found) == len(cluster.primaries)
    return found


@pytest.mark.parametrize(
    ("number", "server"),
    [(signal.SIGKILL, None), (signal.SIGSTOP, bundled_server())],
    ids=["killed", "silent"],
)
def test_a_stream_outlives_its_primary(tmp_path, card, number, server):
    with Cluster(tmp_path, server) as cluster:
        primary = cluster.first_owner(pool_prefix(pool_for(HELLO["model"])))
        replica = cluster.add_replica(primary)

        def fault():
            primary.process.send_signal(number)
            cluster.replace(primary, replica)

        with running(tmp_path, card, cluster) as fleet:
            check_handover(fleet, fault, replica)


def test_a_pool_waits_while_its_slot_moves_and_loses_nothing(tmp_path, card, cluster):
    with running(tmp_path, card, cluster) as fleet:
        slot, source = (
            slot_of(pool_prefix(fleet.pool)),
            cluster.first_owner(pool_prefix(fleet.pool)),
        )
        target = next(node for node in cluster.primaries if node is not source)

        def fault():
            tell(target, "SETSLOT", slot, "IMPORTING", source.id)
            tell(source, "SETSLOT", slot, "MIGRATING", target.id)
            wait_for(lambda: "is away" in fleet.workers[0].log, "the worker to be turned away")
            assert tell(target, "COUNTKEYSINSLOT", slot) == 0
            keys = tell(source, "GETKEYSINSLOT", slot, 1000)
            source.client.migrate("127.0.0.1", target.port, keys, 0, 10_000, auth=PASSWORD)
            for node in (target, *cluster.primaries):
                tell(node, "SETSLOT", slot, "NODE", target.id)

        check_handover(fleet, fault, target)


def test_two_models_on_two_nodes_and_idempotency_keys_on_all(tmp_path, card, cluster):
    names = dict(list(on_each_node(cluster, lambda name: pool_prefix(pool_for(name))).items())[:2])
    keys = on_each_node(cluster, lambda name: idempotency_key(DEFAULT_TENANT, name))
    models = [f"{name}={card.folder}" for name in names.values()]
    with Fleet(tmp_path, card, redis_url=cluster.url) as fleet:
        for model in models:
            fleet.start_worker(model=model, kernels="torch", wait=False)
        fleet.start_api(model=models)

        def complete(model, key=None):
            headers = {"Idempotency-Key": key} if key else {}
            return fleet.http.post(
                "/v1/completions", json=HELLO | {"model": model}, headers=headers
            )

        for node, name in names.items():
            job_id = complete(name).raise_for_status().headers["x-job-id"]
            assert node.client.exists(pool_key(pool_for(name), Kind.JOB, job_id))
        first, second = names.values()
        for node, key in keys.items():
            reply = complete(first, key).raise_for_status()
            assert complete(first, key).json() == reply.json()
            assert complete(second, key).status_code == 409
            assert reply.headers["x-job-id"] in node.client.get(
                idempotency_key(DEFAULT_TENANT, key)
            )

        fleet.start_api(model=models, retention_seconds=0.01)
        assert complete(first, "brief").is_success
        key = idempotency_key(DEFAULT_TENANT, "brief")
        wait_for_equal(
            lambda: cluster.first_owner(key).client.get(key), None, "the key to be swept"
        )


def test_an_unsafe_setting_is_reported_on_any_primary(cluster, caplog):
    check_store(cluster.url)
    assert not caplog.text
    for node in cluster.primaries:
        caplog.clear()
        node.client.config_set("appendfsync", "no")
        check_store(cluster.url)
        node.client.config_set("appendfsync", "always")
        assert "appendfsync no" in caplog.text


def test_a_wrong_url_is_refused_with_its_cause_and_without_its_password(tmp_path, cluster):
    with RedisServer(tmp_path) as single:
        for url, cause in [
            (cluster.url.replace(PASSWORD, "hush"), "invalid username-password"),
            (cluster.url + "/1", "not valid"),
            (cluster.url + "?colour=blue", "not valid"),
            (cluster.url.replace("+cluster", "").partition(",")[0], "is a cluster"),
            (single.url.replace("redis", "redis+cluster"), "Cluster mode is not enabled"),
        ]:
            with pytest.raises(StartupError, match=cause) as refusal:
                check_store(url)
            assert "hush" not in str(refusal.value)
