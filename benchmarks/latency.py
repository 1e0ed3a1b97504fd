"""How long a client waits: for a first token, for a new worker, and across a failover."""

import itertools
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks.product import STANDARD, python, serving
from benchmarks.turns import print_table
from harness import MODEL
from harness.fleet import Fleet
from harness.waiting import wait_for
from tokenmill.catalog import open_model
from tokenmill_ops.bench.workload import Prompt, token_prompts

_URL = "/v1/completions"


def prefix() -> None:
    """Two requests that share 1,000 tokens and differ in the 24 after them."""
    generator = random.Random()
    shared, own = token_prompts(1000, generator), token_prompts(24, generator)
    with serving() as http:
        pairs = [
            [_first_token_ms(http, [*start, *next(own)]) for _ in range(2)]
            for start in (next(shared) for _ in range(5))
        ]
    first, second = map(statistics.median, zip(*pairs, strict=True))
    print_table(("First request, ms", "Second, ms", "Ratio"), [(first, second, first / second)])


def beside_a_batch() -> None:
    """The first token of an interactive request, on an idle fleet and on one that runs a batch."""
    generator = random.Random()
    prompts = token_prompts(STANDARD.prompt_tokens, generator)

    def median_wait() -> float:
        waits = []
        for _ in range(15):
            time.sleep(generator.uniform(0.3, 0.9))
            waits.append(_first_token_ms(http, next(prompts)))
        return statistics.median(waits)

    with serving() as http:
        idle = median_wait()
        batch_id = _start_batch(http, [next(prompts) for _ in range(1000)])
        wait_for(lambda: http.get(f"/v1/batches/{batch_id}").json()["request_counts"]["completed"])
        busy = median_wait()
        if http.get(f"/v1/batches/{batch_id}").json()["status"] != "in_progress":
            raise RuntimeError("the batch did not last through the measurement")
    print_table(("Idle, ms", "Beside a batch, ms", "Ratio"), [(idle, busy, busy / idle)])


def start_up() -> None:
    """From starting `tokenmill worker` to the end of a job that was waiting for it."""
    card, seconds = open_model(MODEL, weights=True), []
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), card) as fleet:
        fleet.start_api(model=[MODEL])
        words = ["worker", f"--model={MODEL}", f"--redis-url={fleet.redis_url}"]
        for _ in range(4):
            job_id = fleet.submit({"prompt": "Hello", "max_tokens": 1})
            started = time.perf_counter()
            with python("-m", "tokenmill_ops", *words):
                if fleet.finish(job_id)["status"] != "completed":
                    raise RuntimeError("the worker did not serve")
                seconds.append(time.perf_counter() - started)
    print_table(("Start to first reply, s",), [(statistics.median(seconds[1:]),)])


def failover() -> None:
    """The pause in a stream whose worker is stopped or killed, with a 2 s lease and a spare."""
    card, rows = open_model(MODEL, weights=True), []
    prompts = token_prompts(STANDARD.prompt_tokens, random.Random())
    with (
        tempfile.TemporaryDirectory() as folder,
        Fleet(Path(folder), card, scripted=False) as fleet,
    ):
        fleet.start_api()
        fleet.start_worker(lease_seconds=2)
        for signal, method in (("SIGTERM", "terminate"), ("SIGKILL", "kill")):
            pauses = [_pause_ms(fleet, next(prompts), method) for _ in range(3)]
            rows.append((signal, statistics.median(pauses)))
    print_table(("Signal", "Longest pause, ms"), rows)


def _pause_ms(fleet: Fleet, prompt: Prompt, method: str) -> float:
    fleet.start_worker(lease_seconds=2)
    arrivals = []
    with fleet.http.stream("POST", _URL, json=STANDARD.body(MODEL, prompt)) as response:
        for _ in filter(None, response.iter_lines()):
            arrivals.append(time.perf_counter())
            if len(arrivals) == 8:
                pid = int(fleet.job(response.headers["x-job-id"])["worker"].split("-")[-2])
                getattr(next(each for each in fleet.workers if each.pid == pid), method)()
    return 1000 * max(b - a for a, b in itertools.pairwise(arrivals))


def _first_token_ms(http: httpx.Client, prompt: Prompt) -> float:
    started = time.perf_counter()
    http.post(_URL, json={"prompt": prompt, "max_tokens": 1}).raise_for_status()
    return 1000 * (time.perf_counter() - started)


def _start_batch(http: httpx.Client, prompts: list[Prompt]) -> str:
    bodies = (STANDARD.body(MODEL, prompt) | {"stream": False} for prompt in prompts)
    lines = (
        json.dumps({"custom_id": str(number), "method": "POST", "url": _URL, "body": body})
        for number, body in enumerate(bodies)
    )
    files = {"file": ("in.jsonl", "\n".join(lines))}
    file = http.post("/v1/files", data={"purpose": "batch"}, files=files).raise_for_status().json()
    batch = http.post("/v1/batches", json={"input_file_id": file["id"], "endpoint": _URL})
    return str(batch.raise_for_status().json()["id"])
