"""Whether a batch's time grows in step with its rows, and its memory not at all.

Each size gets a new fleet: a store that syncs every write, a worker on the scripted model, and the
real `tokenmill api` and `tokenmill chores`. The time runs from the start of the upload to the end
of the download, and every result is checked. Memory is each process's peak RSS, so it needs Linux.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.turns import print_table
from harness import MODEL
from harness.fleet import Fleet
from harness.waiting import free_port, wait_for
from tokenmill.catalog import ModelCard, open_model

URL = "/v1/chat/completions"


@dataclass(frozen=True)
class Run:
    rows: int
    seconds: float
    peak_bytes: dict[str, int]


def write_input(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for number in range(rows):
            messages = [{"role": "user", "content": f"Name a colour for {number}."}]
            body = {"model": MODEL, "messages": messages, "max_tokens": 1, "temperature": 0}
            line = {"custom_id": f"row-{number}", "method": "POST", "url": URL, "body": body}
            file.write(json.dumps(line) + "\n")


def run_batch(http: httpx.Client, source: Path) -> int:
    """The number of results, each of which has been seen to be in its place."""
    with source.open("rb") as file:
        uploaded = http.post("/v1/files", data={"purpose": "batch"}, files={"file": file})
    asked = {"input_file_id": uploaded.raise_for_status().json()["id"], "endpoint": URL}
    batch = http.post("/v1/batches", json=asked).raise_for_status().json()
    while batch["status"] in ("validating", "in_progress", "finalizing"):
        time.sleep(0.1)
        batch = http.get(f"/v1/batches/{batch['id']}").raise_for_status().json()
    if batch["status"] != "completed" or batch["error_file_id"]:
        raise RuntimeError(f"the batch did not complete: {batch}")
    count = 0
    with http.stream("GET", f"/v1/files/{batch['output_file_id']}/content") as download:
        for line in download.iter_lines():
            if json.loads(line)["custom_id"] != f"row-{count}":
                raise RuntimeError(f"line {count + 1} of the output is out of place: {line}")
            count += 1
    return count


@contextmanager
def command(fleet: Fleet, name: str, ready: str, *flags: str) -> Iterator[int]:
    """A new interpreter, since a forked process would count its parent's torch as its own."""
    shared = [f"--model={fleet.model}", f"--redis-url={fleet.redis_url}"]
    words = [name, *shared, f"--data-dir={fleet.folder / 'data'}", *flags]
    environment = {key: value for key, value in os.environ.items() if "TOKENMILL_" not in key}
    log = fleet.log_path(name)
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "tokenmill_ops", *words], env=environment, stderr=output
        )
    try:
        wait_for(lambda: ready in log.read_text() or process.poll() is not None, name)
        if process.poll() is not None:
            raise RuntimeError(log.read_text())
        yield process.pid
    finally:
        process.kill()
        process.wait()


def peak_rss(pid: int) -> int:
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def measure(card: ModelCard, rows: int) -> Run:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fleet, port = stack.enter_context(Fleet(folder, card)), free_port()
        pids = {
            "api": stack.enter_context(command(fleet, "api", "listening", f"--port={port}")),
            "chores": stack.enter_context(command(fleet, "chores", "are ready")),
            "worker": fleet.start_worker(max_batch=128, max_step_tokens=4096).pid,
            "store": fleet.store.process.pid,
        }
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        stack.enter_context(http)
        source = folder / "in.jsonl"
        write_input(source, 200)
        run_batch(http, source)  # a first batch loads kernels and scripts
        write_input(source, rows)
        started = time.perf_counter()
        if (count := run_batch(http, source)) != rows:
            raise RuntimeError(f"{count} results for {rows} rows")
        seconds = time.perf_counter() - started
        peaks = {name: peak_rss(pid) for name, pid in pids.items()}
        peaks["store's data"] = fleet.store.client.info("memory")["used_memory_peak"]
        return Run(rows, seconds, peaks)


def batch_scale() -> None:
    """The time and the peak memory of a batch of 10,000 rows, and of one of 100,000."""
    card = open_model(MODEL)
    small, large = (measure(card, rows) for rows in (10_000, 100_000))
    figures = [("Seconds", small.seconds, large.seconds)]
    figures += [
        (f"Peak MiB, {name}", peak / 2**20, large.peak_bytes[name] / 2**20)
        for name, peak in small.peak_bytes.items()
    ]
    rows = ((name, first, second, second / first) for name, first, second in figures)
    print_table(("", "10,000 rows", "100,000 rows", "Ratio"), rows)
