"""Batches on S3, through Sentinel and on a cluster. Every server is the test's own, on loopback."""

import json
import math
import os
import socket
from contextlib import ExitStack

import boto3
import openai
import pytest
from moto.moto_api._internal.models import moto_api_backend
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem

from harness.cluster import Cluster
from harness.fleet import Fleet
from harness.processes import Process
from harness.redis_server import RedisServer
from harness.waiting import wait_for, wait_for_at_most, wait_for_empty
from tests.api.batches.rig import (
    CHAT,
    RESPONSES,
    Receiver,
    answers,
    jsonl,
    row,
    run_batch,
    start_chores,
)
from tests.support.replication import SentinelGroup
from tokenmill.errors import StartupError
from tokenmill_api.batches.validation import survey_file
from tokenmill_api.chores.connection import connect
from tokenmill_api.files.storage import READ_BYTES, Storage

FILES_URL = "s3://mill/some prefix"


@pytest.fixture
def requests():
    """The WSGI environment of each request to S3."""
    return []


@pytest.fixture
def s3(monkeypatch, requests):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    app = server._server.app
    server._server.app = lambda request, reply: requests.append(request) or app(request, reply)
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
    S3FileSystem.clear_instance_cache()  # it would keep this server's address
    moto_api_backend.reset()  # the buckets belong to the process
    server.stop()


def run_with(variables, target, *arguments):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(variables)
    target(*arguments)


def refuse_deletes(s3):
    denial = {"Effect": "Deny", "Principal": "*", "Action": "s3:DeleteObject"}
    statement = denial | {"Resource": "arn:aws:s3:::mill/*"}
    s3.put_bucket_policy(Bucket="mill", Policy=json.dumps({"Statement": [statement]}))


def test_s3_is_read_in_large_pieces_and_written_in_equal_ones(s3, requests):
    storage = Storage(FILES_URL)
    content = jsonl(row(str(n), "x" * 4000) for n in range(1050))
    storage.write("rows", content)
    requests.clear()
    with storage.open("rows") as file:
        assert survey_file(file, CHAT, lambda _: None).rows == 1050
    methods = [request["REQUEST_METHOD"] for request in requests]
    assert methods.count("GET") == math.ceil(len(content) / READ_BYTES) == 9

    requests.clear()
    pieces = [content, b"a", content[:7_000_000], content[:3_000_000]]
    with storage.writing("uneven") as writer:
        for piece in pieces:
            writer.write(piece)
    parts = [each for each in requests if "partNumber" in each["QUERY_STRING"]]
    first, second, last = (int(part["CONTENT_LENGTH"]) for part in parts)
    assert first == second >= last
    with storage.open("uneven") as file:
        assert file.read() == b"".join(pieces)


@pytest.mark.slow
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

    refuse_deletes(s3)
    with pytest.raises(openai.InternalServerError, match="The file storage failed"):
        client.files.delete(batch.input_file_id)
    assert client.files.content(batch.input_file_id).content == jsonl(rows)
    with pytest.raises(StartupError, match="cannot delete files from s3://mill"):
        Storage("s3://mill/checked").check()
    s3.delete_bucket_policy(Bucket="mill")
    Storage("s3://mill").remove("checked")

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
