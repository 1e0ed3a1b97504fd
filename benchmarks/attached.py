"""What the queue costs an attached engine, and how much one sidecar can carry."""

import os
import shutil
import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from benchmarks.product import cpu_seconds, measure, python, serving
from benchmarks.scripted_engine import STREAMS
from benchmarks.turns import Figures, in_turns, print_table
from harness import MODEL
from harness.engines import PROGRAMS, EngineServer, engine_command
from harness.fleet import Fleet
from harness.waiting import free_port, wait_for
from tokenmill.catalog import open_model
from tokenmill_ops.bench.workload import Clients

_CLIENT_COUNTS = (8, 32)
_NO_CACHE = {"llama.cpp": ["--no-cache-prompt"], "vllm": []}
_OFFERED_RATES = (16_000, 32_000)
_REPLY_TOKENS = 512
_WAVES = 4


def attached(engine: str | None) -> None:
    """The standard workload on each engine that is on PATH: directly, and through the queue."""
    card, rows, starts = open_model(MODEL, weights=True), [], []
    for name in [engine] if engine else [each for each in PROGRAMS if shutil.which(PROGRAMS[each])]:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            command = engine_command(name, card, folder, sequences=32, context=256)
            server = stack.enter_context(EngineServer(command + _NO_CACHE[name], folder / "log"))
            starts.append((name, *_start_up(name, server, folder)))
            flags = [f"--engine={name}", f"--engine-url={server.url}", "--max-batch=32"]
            urls = {"queue": stack.enter_context(serving(*flags)).base_url, "direct": server.url}
            for count in _CLIENT_COUNTS:
                load = Clients(count)
                taken = in_turns({k: partial(measure, url, load) for k, url in urls.items()}, 5)
                ours, direct = taken["queue"], taken["direct"]
                rates = ours["rate"], direct["rate"], f"{ours['rate'] / direct['rate']:.3f}"
                rows.append((name, count, *rates, ours["first"], direct["first"]))
    headings = "Output tokens/s", "Direct", "Ratio", "First token, ms", "Direct"
    print_table(("Engine", "Clients", *headings), rows)
    print_table(("Engine", "From a ready engine to serving, s", "Worker, MiB"), starts)


def _start_up(name: str, server: EngineServer, folder: Path) -> tuple[float, float]:
    """The worker is waiting while the engine starts, as it is with --engine-command."""
    seconds = []
    with Fleet(folder, open_model(MODEL)) as fleet:
        fleet.start_api()
        flags = [f"--engine={name}", f"--engine-url={server.url}", f"--model={fleet.model}"]
        for _ in range(3):
            server.kill()
            with python(
                "-m", "tokenmill_ops", "worker", f"--redis-url={fleet.redis_url}", *flags
            ) as worker:
                server.start()
                ready_at = time.perf_counter()
                wait_for(lambda: worker.pid in fleet.live_workers(), "the worker")
                seconds.append(time.perf_counter() - ready_at)
                resident = worker.memory_info().rss / 2**20
    return statistics.median(seconds), resident


def sidecar() -> None:
    """A worker on one core, and 256 streams from a scripted engine. All else has the others."""
    own, *others = cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, others or cores)
    try:
        taken = in_turns({f"{rate:,}": partial(_carry, rate, own) for rate in _OFFERED_RATES})
    finally:
        os.sched_setaffinity(0, cores)
    headings = "Offered tokens/s", "Logged", "Worker, cores", "Store, cores", "Worker, MiB"
    print_table(headings, [(name, *figures.values()) for name, figures in taken.items()])


def _carry(offered: int, core: int) -> Figures:
    port, card = free_port(), open_model(MODEL)
    with ExitStack() as stack:
        fleet = stack.enter_context(
            Fleet(Path(stack.enter_context(tempfile.TemporaryDirectory())), card)
        )
        fleet.start_api()
        body = {"prompt": list(range(500, 628)), "max_tokens": _REPLY_TOKENS, "ignore_eos": True}
        job_ids = [fleet.submit(body) for _ in range(_WAVES * STREAMS)]
        stack.enter_context(
            python("-m", "benchmarks.scripted_engine", str(port), str(STREAMS / offered))
        )
        flags = ["--engine=vllm", f"--engine-url=http://127.0.0.1:{port}", f"--model={fleet.model}"]
        worker = stack.enter_context(
            python("-m", "tokenmill_ops", "worker", f"--redis-url={fleet.redis_url}", *flags)
        )
        worker.cpu_affinity([core])  # before it has a second thread
        processes = worker, psutil.Process(fleet.store.process.pid)
        wait_for(fleet.live_workers, "the worker")
        began, before = time.perf_counter(), [cpu_seconds(each) for each in processes]
        wait_for(lambda: not fleet.unfinished(), "the jobs", seconds=600)
        seconds = time.perf_counter() - began
        used = [cpu_seconds(each) - was for each, was in zip(processes, before, strict=True)]
        resident = worker.memory_info().rss / 2**20
        logged = sum(fleet.job(each)["progress"]["generated_tokens"] for each in job_ids)
    if logged != len(job_ids) * _REPLY_TOKENS:
        raise RuntimeError(f"only {logged} tokens were logged")
    shares = {"worker": used[0] / seconds, "store": used[1] / seconds}
    return {"rate": logged / seconds, **shares, "memory": resident}
