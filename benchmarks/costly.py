"""What a costly grammar or plugin does to the stream beside it."""

import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.turns import Figures, in_turns, print_table
from harness import MODEL
from harness.fleet import Fleet, read_events
from tokenmill.catalog import ModelCard, open_model
from tokenmill.plugins import Arguments, Plugin, Row


class SlowArguments(Arguments):
    spins: bool


def create_slow(_card: ModelCard) -> Callable[[Any, Sequence[Row[SlowArguments]]], None]:
    def process(_logits: Any, rows: Sequence[Row[SlowArguments]]) -> None:
        for row in rows:
            done = time.perf_counter() + 0.03
            while (left := done - time.perf_counter()) > 0:
                if not row.arguments.spins:
                    time.sleep(left)

    return process


slow = Plugin(SlowArguments, f"{__name__}:create_slow")

_TOKENS = 500
_GRAMMAR = {"structured_outputs": {"grammar": "start: e\ne: e e | /[a-z ]/"}}
_NEIGHBOURS: dict[str, list[dict[str, Any]]] = {
    "A plain job": [{}],
    "An ambiguous grammar": [_GRAMMAR],
    "The same with n = 8": [_GRAMMAR | {"n": 8}],
    "Four such jobs": [_GRAMMAR] * 4,
    "A plugin that sleeps for 30 ms": [{"logits_processor_args": {"slow": {"spins": False}}}],
    "A plugin that spins for 30 ms": [{"logits_processor_args": {"slow": {"spins": True}}}],
}


def beside_a_costly_job() -> None:
    """The time between a stream's tokens, on a stand-in model whose steps take 2 ms."""
    card, plugins = open_model(MODEL, weights=True), [f"{__name__}:slow"]
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder), card) as fleet:
        fleet.start_api(logits_processor=plugins)
        fleet.start_worker(step_seconds=0.002, logits_processor=plugins)
        contenders = {name: partial(_gap, fleet, jobs) for name, jobs in _NEIGHBOURS.items()}
        results = in_turns(contenders)
    plain = results["A plain job"]["mean"]
    rows = [(name, gap["mean"], gap["mean"] / plain, gap["p99"]) for name, gap in results.items()]
    print_table(("Beside", "Mean gap, ms", "Ratio", "p99 gap, ms"), rows)


def _gap(fleet: Fleet, neighbours: list[dict[str, Any]]) -> Figures:
    body = {"prompt": "On and on", "seed": 0, "ignore_eos": True}
    job_ids = [fleet.submit(body | {"max_tokens": 8000} | extra) for extra in neighbours]
    for job_id in job_ids:
        fleet.wait_for_tokens(job_id, 10)
    stream = body | {"max_tokens": _TOKENS, "stream": True}
    with fleet.http.stream("POST", "/v1/completions", json=stream) as response:
        times = [time.perf_counter() for _ in read_events(response)]
    for job_id in job_ids:
        if (status := fleet.job(job_id)["status"]) != "in_progress":
            raise RuntimeError(f"the job beside the stream did not outlast it: {status}")
        fleet.http.post(f"/v1/jobs/{job_id}/cancel")
        fleet.finish(job_id)
    time.sleep(1)  # for a mask that was under way
    gaps = 1000 * np.diff(times[:_TOKENS])
    return {"mean": float(gaps.mean()), "p99": float(np.percentile(gaps, 99))}
