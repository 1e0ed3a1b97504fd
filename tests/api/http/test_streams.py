"""Streams as different readers cut them, and as a stopping front end ends them."""

import json
import os
import re
import signal
from contextlib import ExitStack

import openai
import pytest
from openai._streaming import SSEDecoder

from harness import MODEL
from harness.fleet import Fleet, read_events
from harness.waiting import wait_for, wait_for_equal
from tests.api.http.rig import COMPLETIONS, connect, head, read_answer, read_to_end

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"


@pytest.fixture(scope="module")
def idle(tmp_path_factory, card):
    """It has no worker, so every job waits."""
    with Fleet(tmp_path_factory.mktemp("idle"), card) as fleet:
        fleet.start_api(keep_alive_seconds=0.01)
        yield fleet


def by_blocks(raw):
    blocks = (block for block in raw.decode().split("\n\n") if not block.startswith(":"))
    return [line[6:] for each in blocks for line in each.split("\n") if line.startswith("data: ")]


def test_no_reader_loses_the_event_after_a_keep_alive(idle):
    api = idle.apis[0]
    with api.http.stream("POST", CHAT, json=HI | {"stream": True}) as live:
        job = f"/v1/jobs/{live.headers['x-job-id']}"
        with api.http.stream("GET", f"{job}/events") as events:
            readers, streams = [live.iter_bytes(), events.iter_bytes()], [b"", b""]
            for index, reader in enumerate(readers):
                while b": keep-alive\n" not in streams[index]:
                    streams[index] += next(reader)
            api.http.post(f"{job}/cancel")
            streams = [start + b"".join(rest) for start, rest in zip(streams, readers, strict=True)]
    expected = by_blocks(api.http.get(f"{job}/events").content)
    for raw in streams:
        assert raw.index(b"data: ") < raw.index(b": keep-alive") < raw.rindex(b"data: ")
        assert by_blocks(raw) == [each.data for each in SSEDecoder().iter_bytes([raw])] == expected
    assert re.findall(rb"^id:(.*)", streams[1], re.M) == [b" %d" % n for n in range(len(expected))]


def test_unicodes_line_breaks_do_not_cut_an_event(scripted):
    text = "a\u2028b\u0085c\u2029d雪\\"
    body = {"prompt": text, "echo": True, "max_tokens": 0, "stream": True}
    with scripted.http.stream("POST", COMPLETIONS, json=body) as response:
        *chunks, _ = (data for _, data in read_events(response))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text


def test_a_stopping_front_end_tells_each_stream_how_to_resume(idle):
    staying, stopping = idle.apis[0], idle.start_api(drain_seconds=0)
    client = stopping.client()
    sdk_streams = [
        client.chat.completions.create(model=MODEL, stream=True, **HI),
        client.responses.create(model=MODEL, input="Hi", stream=True),
    ]
    job_id = sdk_streams[0].response.headers["x-job-id"]
    path = f"/v1/jobs/{job_id}/events"
    with stopping.http.stream("GET", path, headers={"last-event-id": "6"}) as resumed:
        stopping.terminate()
        [(event_id, last)] = read_events(resumed)
    assert event_id is None and f"{path} with the header 'Last-Event-ID: 6'" in str(last)

    for stream in sdk_streams:
        seen = []
        with pytest.raises(openai.APIError) as raised:
            for event in stream:
                seen.append(event)
        job_id = stream.response.headers["x-job-id"]
        assert raised.value.code == "front_end_stopping" and job_id in raised.value.message
        assert f"Last-Event-ID: {len(seen) - 1}'" in raised.value.message
        assert staying.http.get(f"/v1/jobs/{job_id}").json()["status"] == "queued"
    assert stopping.wait() == 0
    log = re.sub(".* INFO tokenmill.broker.endings: .*\n", "", stopping.log)  # of other tests' jobs
    assert re.fullmatch(".*listening.*\n.*breaking off 3 open requests\n", log)


def test_a_stopping_front_end_answers_the_rest_and_leaves_no_job_without_a_client(idle):
    staying, stopping = idle.apis[0], idle.start_api(drain_seconds=600)
    form = {"files": {"file": ("a", bytes(2**25))}, "data": {"purpose": "batch"}}
    file_id = stopping.http.post("/v1/files", **form).json()["id"]
    job_id, before = idle.submit({"prompt": "Hi"}), idle.unfinished()
    body = json.dumps(HI).encode()
    sized, multipart = (
        f"Content-Length: {len(body)}",
        "Content-Type: multipart/form-data; boundary=a",
    )
    requests = {
        "poll": head(path=f"/v1/jobs/{job_id}?wait=600", method="GET"),
        "half a body": head(sized, path=CHAT) + b"{",
        "upload": head(sized, multipart, path="/v1/files") + b"--a\r\n",
        "download": head(path=f"/v1/files/{file_id}/content", method="GET"),
        "plain": head(sized, path=CHAT) + body,
        "keyed": head(sized, "Idempotency-Key: once", path=CHAT) + body,
    }
    with ExitStack() as stack:
        connections = {name: stack.enter_context(connect(stopping)) for name in requests}
        for name, request in requests.items():
            connections[name].sendall(request)
        wait_for_equal(idle.unfinished, before + 2, "the blocking requests' jobs")
        download = connections.pop("download")
        assert download.recv(12) == b"HTTP/1.1 200"
        stopping.terminate()
        wait_for(lambda: not stopping.answers(), "the drain to begin")
        os.kill(stopping.pid, signal.SIGINT)
        answers = {name: read_answer(connection) for name, connection in connections.items()}
        assert stopping.wait() == 0 and len(read_to_end(download)) < 2**25
    assert {(each.status, each.code) for each in answers.values()} == {(503, "front_end_stopping")}
    for name, status in (("plain", "cancelled"), ("keyed", "queued")):
        job = staying.http.get(f"/v1/jobs/{answers[name].headers['x-job-id']}")
        assert job.json()["status"] == status
    assert "refused with 503 (front_end_stopping)" in stopping.log
    others = re.sub(
        r".*INFO (tokenmill_api.refusals|tokenmill.broker.endings):.*\n", "", stopping.log
    )
    assert re.fullmatch(".*listening.*\n.*breaking off 6 open requests\n", others)
    assert len(list(idle.folder.glob("data/files/bodies/*"))) == 1
