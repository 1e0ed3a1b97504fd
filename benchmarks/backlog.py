"""What a long queue costs."""

import asyncio
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import uvloop

from benchmarks.turns import Figures, in_turns, print_table
from harness import MODEL
from harness.fleet import Fleet
from tokenmill.broker.producer import Producer, Terms
from tokenmill.broker.store import Store
from tokenmill.catalog import open_model
from tokenmill.jobs import Job, Lane, new_job_id
from tokenmill.params import SamplingParams


def backlog() -> None:
    """Submitting and polling, behind 10,000 and 100,000 queued jobs."""
    card = open_model(MODEL)
    with (
        tempfile.TemporaryDirectory() as folder,
        Fleet(Path(folder, "small"), card) as small,
        Fleet(Path(folder, "large"), card) as large,
    ):
        fleets = {"10,000": small, "100,000": large}
        for name, fleet in fleets.items():
            fleet.start_api()
            uvloop.run(_fill(fleet, card.fingerprint, int(name.replace(",", ""))))
        results = in_turns({name: partial(_submit_and_poll, each) for name, each in fleets.items()})
    rows = [(name, *figures.values()) for name, figures in results.items()]
    ratios = [results["100,000"][key] / figure for key, figure in results["10,000"].items()]
    print_table(
        ("Backlog", "Submit, ms", "Poll, ms", "Store KiB a job"), [*rows, ("Ratio", *ratios)]
    )


def _used_kib(fleet: Fleet) -> float:
    return float(fleet.store.client.info("memory")["used_memory"]) / 1024


async def _fill(fleet: Fleet, fingerprint: str, count: int) -> None:
    async def submit_some(count: int) -> None:
        for _ in range(count):
            job = Job(
                id=new_job_id(fleet.pool),
                prompts=[list(range(1000, 1128))],
                params=SamplingParams(max_tokens=64, seed=0),
                fingerprint=fingerprint,
                lane=Lane.BACKGROUND,
            )
            await Producer(store, fleet.pool).submit(job, Terms())

    async with Store(fleet.redis_url) as store:
        await asyncio.gather(*(submit_some(count // 25) for _ in range(25)))


def _submit_and_poll(fleet: Fleet) -> Figures:
    submits, polls = [], []
    for _ in range(200):
        started = time.perf_counter()
        job_id = fleet.submit({"prompt": "Hello"})
        submitted = time.perf_counter()
        fleet.job(job_id)
        submits.append(1000 * (submitted - started))
        polls.append(1000 * (time.perf_counter() - submitted))
    kib = _used_kib(fleet) / fleet.unfinished()
    return {"submit": statistics.median(submits), "poll": statistics.median(polls), "memory": kib}
