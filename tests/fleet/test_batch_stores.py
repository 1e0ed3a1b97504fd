"""Batches on S3, through Sentinel and on a cluster. Every server is the test's own, on loopback."""

import os
import socket
from contextlib import ExitStack

import boto3
import pytest
from moto.server import ThreadedMotoServer

from harness.fleet import Fleet
from harness.processes import Process
from harness.redis_server import RedisServer
from harness.waiting import wait_for, wait_for_at_most, wait_for_empty
from tests.api.batches.rig import (
    RESPONSES,
    Receiver,
    answers,
    row,
    run_batch,
    start_chores,
)
from tests.support.replication import Cluster, SentinelGroup
from tokenmill.errors import StartupError
from tokenmill_api.chores.connection import connect
from tokenmill_api.files.storage import Storage

FILES_URL = "s3://mill/some prefix"


@pytest.fixture
def s3(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    start_process = Process.__init__

    def start_with_variables(self, log_path, target, *arguments):
        start_process(self, log_path, run_with, variables, target, *arguments)

    # A process is forked from a server whose environment is older than this test.
    monkeypatch.setattr(Process, "__init__", start_with_variables)
    client = boto3.client("s3", endpoint_url=variables["AWS_ENDPOINT_URL"])
    client.create_bucket(Bucket="mill")
    yield client
    server.stop()


def run_with(variables, target, *arguments):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(variables)
    target(*arguments)


def test_files_and_batches_live_in_s3(fleet, s3):
    def objects():
        return [each["Key"] for each in s3.list_objects_v2(Bucket="mill").get("Contents", [])]

    def open_uploads():
        return s3.list_multipart_uploads(Bucket="mill").get("Uploads", [])

    fleet.start_worker(wait=False)
    start_chores(fleet, wait=False, files_url=FILES_URL, batch_window=32)
    client = fleet.start_api(files_url=FILES_URL).client()

    # Above one part of an upload, with results that spill to storage.
    rows = [row(str(n), url=RESPONSES, metadata={"a": "x" * 2**17}) for n in range(70)]
    batch = run_batch(client, rows, RESPONSES)
    assert answers(client, batch) == [(str(n), str(n)) for n in range(70)]
    wait_for_at_most(objects, 2, "only the input and the output")
    assert len(objects()) == 2
    assert all(key.startswith("some prefix/bodies/") for key in objects())
    assert not (fleet.folder / "data").exists()

    with socket.create_connection(("127.0.0.1", fleet.api.port)) as connection:
        connection.sendall(
            b"POST /v1/files HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999\r\n"
            b"Content-Type: multipart/form-data; boundary=b\r\n\r\n--b\r\n"
            b'Content-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + b"x" * 9 * 2**20
        )
        wait_for(open_uploads)
    for file in client.files.list():
        client.files.delete(file.id)
    wait_for_empty(open_uploads, "the upload to be aborted")
    assert objects() == []

    with pytest.raises(StartupError, match="cannot write files to s3://absent"):
        Storage("s3://absent").check()


@pytest.mark.parametrize("topology", [SentinelGroup, Cluster])
def test_a_batch_and_its_webhook_on_a_replicated_store(tmp_path, card, topology):
    with ExitStack() as stack:
        store, receiver = stack.enter_context(topology(tmp_path)), stack.enter_context(Receiver())
        settings = {"webhooks": [f"default:secret:{receiver.url}"]}
        if topology is Cluster:
            store.wait_until_up()
            with pytest.raises(StartupError, match="--chores-redis-url"):
                connect(store.url)
            settings["chores_redis_url"] = stack.enter_context(RedisServer(tmp_path / "rq")).url
        fleet = stack.enter_context(Fleet(tmp_path, card, redis_url=store.url))
        fleet.start_worker(wait=False)
        start_chores(fleet, wait=False, **settings)
        client = fleet.start_api(webhooks=settings["webhooks"]).client()

        batch = run_batch(client, [row("a"), row("b")], extra_headers={"Idempotency-Key": "a"})
        assert answers(client, batch) == [("a", "a"), ("b", "b")]
        assert client.files.delete(batch.output_file_id).deleted
        assert wait_for(receiver.events) == [("batch.completed", batch.id)]
