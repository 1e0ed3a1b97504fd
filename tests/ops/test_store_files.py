"""The embedded store after a power cut, with a damaged file, and on a disk that fills up."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import redis

from harness.waiting import wait_for
from tests.ops.test_store import running
from tests.support.servers import SERVERS, installed
from tokenmill.errors import StartupError
from tokenmill_ops.store import claim_store
from tokenmill_ops.supervisor.child import Child
from tokenmill_ops.supervisor.fleet import _store_service

WRITE = b"*3\r\n$3\r\nSET\r\n$4\r\nlost\r\n$1\r\n1\r\n"


def write_and_crash(data_dir, server, tail):
    with claim_store(data_dir) as store, running(replace(store, server=server)) as (_, client):
        client.set("kept", b"ends in zeros\0\0")
    [path] = store.folder.rglob("*.incr.aof")
    with path.open("ab") as file:
        file.write(tail)


def check_contents(store):
    with running(store) as (_, client):
        assert (client.keys(), client.get("kept")) == ([b"kept"], b"ends in zeros\0\0")


@pytest.mark.parametrize("program", SERVERS)
@pytest.mark.parametrize(
    "written", [b"", WRITE[:15], b"*1\r\n$5\r\nMULTI\r\n" + WRITE], ids=["none", "half", "open"]
)
def test_zeros_at_the_end_are_removed_with_the_write_that_they_cut(
    tmp_path, program, written, caplog
):
    write_and_crash(tmp_path, installed(program), written + bytes(3_000_000))
    assert not caplog.text
    with claim_store(tmp_path) as store:
        assert "ended in 3000000 zero bytes" in caplog.text
        check_contents(replace(store, server=program))


@pytest.mark.parametrize("program", SERVERS)
def test_the_command_that_is_offered_for_other_damage_mends_it(tmp_path, program):
    data_dir = tmp_path / "it's mine"
    write_and_crash(data_dir, installed(program), b"nonsense\r\n" + WRITE)
    with claim_store(data_dir) as store:
        store = replace(store, server=program)
        child = Child(_store_service(store))
        with pytest.raises(StartupError, match="is damaged") as refusal:
            wait_for(child.tend)
        command = str(refusal.value).partition("damage on: ")[2]
        subprocess.run(command, shell=True, input=b"y\n", check=True)
        check_contents(store)


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 2 MiB, which exists only for the process that holds it."""
    script = f"mount -t tmpfs -o size=2m tmpfs {tmp_path} && echo mounted && exec cat"
    if not shutil.which("unshare"):
        pytest.skip("needs Linux's unshare")
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not mount a file system")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def test_a_full_disk_is_named_and_space_is_all_that_it_needs(small_disk, monkeypatch, caplog):
    monkeypatch.setattr(Path, "resolve", Path.absolute)  # it would lead out of the holder's mounts
    (ballast := small_disk / "ballast").write_bytes(bytes(2**20))
    with claim_store(small_disk) as store, redis.from_url(store.url) as client:
        child = Child(_store_service(store), is_proven=True)
        try:
            wait_for(lambda: child.tend() or store.is_ready())
            client.set("kept", 1)
            # The server takes a write back that does not fit, which leaves some space.
            with pytest.raises(redis.ConnectionError):
                client.set("large", os.urandom(2**21))
            wait_for(lambda: child.tend() or "too little space" in caplog.text)

            wait_for(lambda: child.tend() or store.is_ready())
            with pytest.raises(OSError, match="No space"), ballast.open("ab") as file:
                file.write(bytes(2**21))
            with pytest.raises(redis.ConnectionError):
                client.set("small", os.urandom(2**13))
            wait_for(lambda: child.tend() or "No space left on device" in caplog.text)
            with pytest.raises(StartupError, match="No space left"), claim_store(small_disk / "b"):
                pass

            ballast.unlink()
            wait_for(lambda: child.tend() or store.is_ready())
            assert client.set("later", 1) and sorted(client.keys()) == [b"kept", b"later"]
        finally:
            child.kill()
            wait_for(lambda: child.tend() or child.has_stopped)
