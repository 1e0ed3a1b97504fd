"""Has a release store one of everything, stops it in mid-batch, and prints what it has left.

    python -m tools.stored_state RELEASE/.venv/bin/tokenmill > tests/compat/state_<release>.json

Every request forces one token, so that any model's forward pass continues the work alike.
"""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx

from harness import MODEL
from harness.redis_server import RedisServer
from harness.waiting import free_port, wait_for

FORCE = {"model": MODEL, "temperature": 0, "logit_bias": {"11977": 100}}
RUNNING_ROWS = 40
_A_CENTURY = 3 * 10**9
_KEEP = [f"--{name}-seconds={_A_CENTURY}" for name in ("deadline", "retention", "batch-retention")]


class _Client:
    def __init__(self, url: str) -> None:
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.keyed: list[dict[str, Any]] = []

    def get(self, path: str) -> Any:
        return self.http.get(path).raise_for_status().json()

    def post(self, path: str, key: str = "", **content: Any) -> str:
        """Returns the id in the reply."""
        headers = {"idempotency-key": key} if key else {}
        made: str = self.http.post(path, headers=headers, **content).raise_for_status().json()["id"]
        if key:
            self.keyed.append({"path": path, "key": key, "json": content["json"], "id": made})
        return made

    def upload(self, name: str, text: str, purpose: str) -> str:
        return self.post("/v1/files", files={"file": (name, text)}, data={"purpose": purpose})

    def start_batch(self, lengths: list[int], key: str) -> str:
        bodies = [FORCE | {"prompt": "Go", "max_tokens": length} for length in lengths]
        rows = [{"custom_id": f"r\u00f6w {n}", "body": body} for n, body in enumerate(bodies)]
        file_id = self.upload("in.jsonl", "\n".join(map(json.dumps, rows)), "batch")
        asked = {"input_file_id": file_id, "endpoint": "/v1/completions", "metadata": {"of": key}}
        return self.post("/v1/batches", key, json=asked)

    def is_up(self) -> bool:
        with suppress(httpx.TransportError):
            return bool(self.get("/v1/fleet")["workers"])
        return False


@contextmanager
def _running(*words: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(words, stdout=sys.stderr) as process:
        try:
            yield process
        finally:
            process.kill()


def _finish_some(client: _Client) -> dict[str, str]:
    job = {"url": "/v1/completions", "body": FORCE | {"prompt": "Go", "max_tokens": 2}}
    response = FORCE | {"input": "Go", "max_output_tokens": 2, "background": True}
    ids = {
        "file": client.upload('Gr\u00fc\u00dfe "1".txt', "\u6c34\u8f66\r\n", "user_data"),
        "job": client.post("/v1/jobs", "job key", json=job),
        "response": client.post("/v1/responses", json=response),
        "batch": client.start_batch([1, -1, 2], "ended batch"),
    }
    wait_for(lambda: client.get(f"/v1/batches/{ids['batch']}")["status"] == "completed")
    wait_for(lambda: not any(queue["unfinished"] for queue in client.get("/v1/fleet")["queues"]))
    return ids


def _read_back(client: _Client, ids: dict[str, str]) -> dict[str, str]:
    """The replies that must never change, by path."""
    files = [f"/v1/files/{file['id']}" for file in client.get("/v1/files")["data"]]
    response = f"/v1/responses/{ids['response']}"
    paths = [
        f"/v1/jobs/{ids['job']}",
        response,
        f"{response}/input_items",
        f"/v1/batches/{ids['batch']}",
    ]
    paths += [*files, *(f"{path}/content" for path in files)]
    return {path: client.http.get(path).raise_for_status().text for path in paths}


def _dump_key(store: Any, key: Any) -> dict[str, Any]:
    """redis-py's annotations do not know that this client decodes its replies."""
    readers: dict[str, Any] = {
        "string": lambda: store.get(key),
        "hash": lambda: store.hgetall(key),
        "set": lambda: sorted(store.smembers(key)),
        "zset": lambda: dict(store.zrange(key, 0, -1, withscores=True)),
        "stream": lambda: dict(store.xrange(key)),
    }
    return {"type": (kind := store.type(key)), "value": readers[kind]()}


def capture(program: str, folder: Path) -> dict[str, Any]:
    with ExitStack() as stack:
        store = stack.enter_context(RedisServer(folder / "store"))
        # A webhook's receiver that refuses every connection, so that events stay in the outbox.
        deaf = stack.enter_context(socket.socket())
        deaf.bind(("127.0.0.1", 0))
        hook = f"--webhooks=default:secret:http://127.0.0.1:{deaf.getsockname()[1]}"
        common, port = [f"--model={MODEL}", f"--redis-url={store.url}"], free_port()
        shared = [*common, hook, f"--data-dir={folder}"]
        stack.enter_context(_running(program, "api", *shared, *_KEEP, f"--port={port}"))
        chores = stack.enter_context(_running(program, "chores", *shared, "--batch-window=4"))
        worker = stack.enter_context(_running(program, "worker", *common))
        client = _Client(f"http://127.0.0.1:{port}")
        wait_for(client.is_up, seconds=600)

        ids = _finish_some(client)
        ids["running"] = client.start_batch([1 + n % 8 for n in range(RUNNING_ROWS)], "running")
        path = f"/v1/batches/{ids['running']}"
        wait_for(lambda: client.get(path)["request_counts"]["completed"] >= 8)
        chores.kill()
        worker.terminate()
        worker.wait()
        later = {"input": "On", "previous_response_id": ids["response"], "max_output_tokens": 3}
        ids["queued"] = client.post("/v1/responses", json=FORCE | later | {"background": True})
        keys = sorted(store.client.keys("tokenmill:*"))
        files = sorted(path for path in (folder / "files").rglob("*") if path.is_file())
        return {
            "at": int(time.time()),
            "ids": ids,
            "keyed": client.keyed,
            "replies": _read_back(client, ids),
            "keys": {key: _dump_key(store.client, key) for key in keys},
            "files": {str(path.relative_to(folder)): path.read_bytes().decode() for path in files},
        }


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        print(json.dumps(capture(sys.argv[1], Path(scratch)), indent=1))
