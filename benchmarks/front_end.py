"""What one front end can carry. The workers' model is scripted."""

import asyncio
import json
import resource
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil
import uvloop

from benchmarks.product import cpu_seconds, python
from benchmarks.turns import Figures, in_turns, print_table
from harness import MODEL
from harness.fleet import Fleet
from harness.waiting import free_port, wait_for
from tokenmill.catalog import open_model

_STREAMS, _TOKENS = 500, 200


@dataclass
class _Stream(asyncio.Protocol):
    """A client that only counts, since it shares the cores with what it measures."""

    request: bytes
    closed: asyncio.Future[None] = field(default_factory=asyncio.Future)
    frames: int = 0
    is_whole: bool = False

    def connection_made(self, transport: asyncio.Transport) -> None:
        transport.write(self.request)

    def data_received(self, data: bytes) -> None:
        self.frames += data.count(b"data: {")
        self.is_whole |= b"data: [DONE]" in data

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set_result(None)


def streaming() -> None:
    """500 streams of 200 tokens, against a bare FastAPI endpoint that sends ready bytes."""
    bare_port = free_port()
    bare = ["-m", "uvicorn", "benchmarks.bare_sse:app", f"--port={bare_port}", "--no-access-log"]
    with _fleet() as (fleet, api, port), python(*bare) as bare_api:
        fleet.start_worker(max_batch=_STREAMS, max_step_tokens=4096, kv_cache_tokens=2**18)
        wait_for(partial(_listens, bare_port))
        store = psutil.Process(fleet.store.process.pid)
        step_seconds = _STREAMS / _stream_rates(port, api)["wall"]
        results = in_turns(
            {
                "tokenmill": partial(_stream_rates, port, api, store),
                "Bare, at that pace": partial(
                    _stream_rates, bare_port, bare_api, query=f"?step_seconds={step_seconds}"
                ),
                "Bare, flat out": partial(_stream_rates, bare_port, bare_api),
            },
            rounds=5,
        )
    ours = results["tokenmill"]["core"]
    print_table(
        ("", "Tokens a core-second", "tokenmill's share", "Tokens a second", "A store core-second"),
        (
            (name, each["core"], ours / each["core"], each["wall"], each.get("store", "-"))
            for name, each in results.items()
        ),
    )


def open_streams(count: int = 2000) -> None:
    """2,000 streams wait at one front end, and then a worker finishes them all."""

    async def hold() -> list[object]:
        idle_bytes = api.memory_info().rss
        streams = await _open(port, count, tokens=16)
        await asyncio.to_thread(wait_for, lambda: fleet.unfinished() == count)
        before = cpu_seconds(api)
        await asyncio.sleep(10)
        busy, grown = (cpu_seconds(api) - before) / 10, api.memory_info().rss - idle_bytes
        await asyncio.to_thread(fleet.start_worker, max_batch=256, max_step_tokens=4096)
        await asyncio.gather(*(stream.closed for stream in streams))
        whole = sum(stream.is_whole and stream.frames >= 2 for stream in streams)
        return [count, whole, grown / count / 1024, f"{busy:.0%}"]

    with _fleet() as (fleet, api, port):
        row = uvloop.run(hold())
    print_table(("Open streams", "Completed", "KiB a stream", "Core use while waiting"), [row])


@contextmanager
def _fleet() -> Iterator[tuple[Fleet, psutil.Process, int]]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), open_model(MODEL)) as fleet:
        flags = [f"--model={fleet.model}", f"--redis-url={fleet.redis_url}", f"--port={port}"]
        with python("-m", "tokenmill_ops", "api", *flags, f"--data-dir={folder}") as api:
            wait_for(partial(_listens, port))
            uvloop.run(_wait_until_serving(port))
            yield fleet, api, port


async def _wait_until_serving(port: int) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET /ready HTTP/1.1\r\nhost: bench\r\nconnection: close\r\n\r\n")
    await reader.read()
    writer.close()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def _open(port: int, count: int, tokens: int, query: str = "") -> list[_Stream]:
    streams = []
    for number in range(count):
        body = {"prompt": [1000 + number], "max_tokens": tokens, "temperature": 0, "stream": True}
        content = json.dumps(body)
        head = f"POST /v1/completions{query} HTTP/1.1\r\nhost: bench\r\nconnection: close\r\n"
        request = f"{head}content-length: {len(content)}\r\n\r\n{content}".encode()
        connect = asyncio.get_running_loop().create_connection
        streams.append((await connect(partial(_Stream, request), "127.0.0.1", port))[1])
    return streams


def _stream_rates(
    port: int, server: psutil.Process, store: psutil.Process | None = None, query: str = ""
) -> Figures:
    async def stream_all() -> int:
        streams = await _open(port, _STREAMS, _TOKENS, query)
        await asyncio.gather(*(stream.closed for stream in streams))
        if not all(stream.is_whole for stream in streams):
            raise RuntimeError("a stream was cut short")
        # A token that holds half a character sends no frame, and so is not counted.
        return sum(min(stream.frames, _TOKENS) for stream in streams)

    clocks = {"wall": time.perf_counter, "core": partial(cpu_seconds, server)}
    if store:
        clocks["store"] = partial(cpu_seconds, store)
    before = {name: clock() for name, clock in clocks.items()}
    tokens = uvloop.run(stream_all())
    return {name: tokens / (clock() - before[name]) for name, clock in clocks.items()}
