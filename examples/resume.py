"""Reads a stream to its end although the connection drops, with no token lost or repeated."""

import json
import os
import sys
import time
import uuid
from collections.abc import Iterator
from typing import Any

import httpx

BASE_URL = os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1")
API_KEY = os.environ.get("OPENAI_API_KEY", "unused")
MAX_CONNECTIONS = 10
DROP_AFTER_EVENTS = 5  # only to show a drop: leave it out of your own program


def stream_chat(http: httpx.Client, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields each chunk of the reply once, over as many connections as that takes."""
    # Without an idempotency key, the server takes a dropped connection for a cancellation.
    key = {"Idempotency-Key": str(uuid.uuid4())}
    job_id, num_events = None, 0
    for _ in range(MAX_CONNECTIONS):
        if num_events == 0:
            connection = http.stream("POST", "/chat/completions", json=body, headers=key)
        else:
            last = {"Last-Event-ID": str(num_events - 1)}  # events are numbered from 0
            connection = http.stream("GET", f"/jobs/{job_id}/events", headers=last)
        try:
            with connection as reply:
                job_id = reply.raise_for_status().headers["x-job-id"]
                for data in read_events(reply):
                    if data == b"[DONE]":
                        return
                    yield json.loads(data)
                    num_events += 1
                    if num_events == DROP_AFTER_EVENTS:
                        raise httpx.ReadError("dropped on purpose")
        except httpx.TransportError as error:
            print(f"[connection lost after {num_events} events: {error}]", file=sys.stderr)
        time.sleep(1)
    sys.exit(f"Gave up after {MAX_CONNECTIONS} connections.")


def read_events(reply: httpx.Response) -> Iterator[bytes]:
    """The data of each whole event. `iter_lines` would also split at U+2028 inside a string."""
    rest = b""
    for piece in reply.iter_bytes():
        *lines, rest = (rest + piece).split(b"\n")
        yield from (line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: "))


def main() -> None:
    headers = {"Authorization": f"Bearer {API_KEY}"}
    with httpx.Client(base_url=BASE_URL, headers=headers, timeout=60) as http:
        body = {
            "model": http.get("/models").raise_for_status().json()["data"][0]["id"],
            "messages": [{"role": "user", "content": "In one sentence, what is a water mill?"}],
            "temperature": 0,
            "max_completion_tokens": 100,
            "stream": True,
        }
        for chunk in stream_chat(http, body):
            if error := chunk.get("error"):
                sys.exit(f"{error['message']} ({error['code']})")
            print(chunk["choices"][0]["delta"].get("content") or "", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
