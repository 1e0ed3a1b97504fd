import os
import stat
import subprocess
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest
import redis

from harness.waiting import wait_for
from tokenmill.errors import StartupError
from tokenmill_ops.store import bundled_server, claim_store, find_server


@contextmanager
def running(store):
    server = subprocess.Popen(store.command, stdout=subprocess.DEVNULL)
    try:
        wait_for(store.is_ready)
        with redis.from_url(store.url) as client:
            yield server, client
    finally:
        server.kill()
        server.wait()


@pytest.mark.parametrize("name", ["plain", "a b 'c\" #?%20é", "long" * 40])
def test_a_write_outlives_a_killed_server(tmp_path, name):
    with claim_store(tmp_path / name) as store, running(store) as (_, client):
        client.set("key", "value")
    with claim_store(tmp_path / name) as store:
        assert not store.is_ready()
        with running(store) as (_, client):
            assert client.get("key") == b"value"


@pytest.mark.parametrize("name", ["short", "long" * 40])
def test_is_durable_and_closed_to_others(tmp_path, name):
    (tmp_path / name / "store").mkdir(mode=0o755, parents=True)
    with claim_store(tmp_path / name) as store, running(store) as (server, client):
        config = client.config_get()
        assert (config["appendfsync"], config["maxmemory-policy"]) == ("always", "noeviction")
        assert psutil.Process(server.pid).net_connections("inet") == []
        for folder in (store.folder, store.socket_path.parent):
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_rewritten_log_loads_in_the_other_server(tmp_path):
    """As when Redis is installed or removed later. Without one on PATH, both are the bundled."""
    with claim_store(tmp_path) as store:
        for count, server in enumerate([bundled_server(), find_server(), bundled_server()], 1):
            with running(replace(store, server=server)) as (_, client):
                if count == 1:
                    client.xgroup_create("queue", "workers", id="0", mkstream=True)
                client.xadd("queue", {"job": count})
                client.xreadgroup("workers", "worker", {"queue": ">"})
                assert client.xpending("queue", "workers")["pending"] == count
                client.bgrewriteaof()
                wait_for(lambda: not client.info()["aof_rewrite_in_progress"])


def test_one_data_directory_has_one_store(tmp_path):
    (tmp_path / "alias").symlink_to(tmp_path)
    with (
        claim_store(tmp_path),
        pytest.raises(StartupError, match="another `tokenmill serve`"),
        claim_store(tmp_path / "alias"),
    ):
        pass


def test_a_file_is_no_data_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="cannot keep data in"), claim_store(tmp_path / "file"):
        pass


@pytest.mark.parametrize(
    ("banner", "is_used"),
    [("Redis server v=7.0.15 sha=0", True), ("Redis server v=6.2.14 sha=0", False), ("", False)],
)
def test_prefers_a_recent_server_on_the_path(tmp_path, monkeypatch, banner, is_used):
    server = tmp_path / "redis-server"
    server.write_text(f"#!/bin/sh\necho '{banner}'\n")
    server.chmod(0o755)
    monkeypatch.setitem(os.environ, "PATH", str(tmp_path))
    assert find_server() == (server if is_used else bundled_server())
