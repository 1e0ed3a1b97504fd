"""The product as a user runs it, and the load that `tokenmill bench` puts on any server."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import uvloop

from benchmarks.turns import Figures
from harness import MODEL
from harness.waiting import free_port, wait_for
from tokenmill_ops.bench.client import Target
from tokenmill_ops.bench.load import run_benchmark
from tokenmill_ops.bench.workload import Load, Workload

STANDARD = Workload()


@contextmanager
def python(*words: str) -> Iterator[psutil.Popen]:
    """A new interpreter, whose output is shown only if it fails."""
    environment = {key: value for key, value in os.environ.items() if "TOKENMILL_" not in key}
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            [sys.executable, *words], env=environment, stdout=log, stderr=subprocess.STDOUT
        )
        try:
            yield process
        finally:
            if process.poll():
                log.seek(0)
                print(log.read(), file=sys.stderr)
            with suppress(psutil.NoSuchProcess):
                process.terminate()
            process.wait()


@contextmanager
def serving(*flags: str, model: str = MODEL) -> Iterator[httpx.Client]:
    """`tokenmill serve` with its embedded store, once its worker is up."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        words = ["serve", f"--model={model}", f"--port={port}", f"--data-dir={Path(folder)}"]
        http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)
        with python("-m", "tokenmill_ops", *words, *flags) as process, http:
            wait_for(lambda: _has_a_worker(process, http), "tokenmill serve", seconds=600)
            yield http


def _has_a_worker(process: psutil.Popen, http: httpx.Client) -> bool:
    if process.poll() is not None:
        raise RuntimeError("tokenmill serve has exited")
    try:
        return bool(http.get("/v1/fleet").json().get("workers"))
    except httpx.TransportError:
        return False


def measure(url: object, load: Load, workload: Workload = STANDARD, warm_up: int = 1) -> Figures:
    """Output tokens a second, and latencies in milliseconds."""
    [run] = uvloop.run(run_benchmark(Target(str(url)), workload, [load], warm_up=warm_up)).runs
    if (
        run.failed
        or run.cached_tokens
        or run.output_tokens != run.requests * workload.output_tokens
    ):
        raise RuntimeError(f"the server did not do the whole workload: {run}")
    return {
        "rate": run.output_tokens_per_second,
        "first": run.time_to_first_token_ms.p50 or 0.0,
        "gap": run.token_gap_ms.p50 or 0.0,
        "slow gap": run.token_gap_ms.p99 or 0.0,
    }


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)
