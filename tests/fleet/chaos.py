"""A seeded chaos run: the same requests on a calm fleet and on one that keeps breaking.

    python -m tests.fleet.chaos --jobs 1000 --faults 50 --seed 1 [--real]

The seed fixes the requests and the order of the faults. Where each fault lands is up to the clock.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness import MODEL
from harness.fleet import Fleet
from harness.waiting import wait_for
from tests.fleet.chaos_clients import make_requests
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.catalog import open_model

FAULTS = ("kill worker", "kill front end", "freeze worker", "kill store", "stop worker")
_LEASE_SECONDS = 1.0
_PLUGINS = {"logits_processor": ["dry"]}


@dataclass
class Outcome:
    jobs: int
    faults: Counter
    failovers: int
    differing: list[int]
    """The requests whose reply is not that of the calm fleet."""
    logs: int
    logs_without_one_ending: int

    @property
    def is_clean(self):
        return self.logs == self.jobs and not (self.differing or self.logs_without_one_ending)


class Saboteur:
    """Keeps two front ends and two workers, replacing what it breaks."""

    def __init__(self, fleet, rng):
        self._fleet = fleet
        self._rng = rng
        self.apis = [self._start_api() for _ in range(2)]
        self._workers = [self._start_worker() for _ in range(2)]
        self.wait_until_whole()

    def wait_until_whole(self):
        wait_for(lambda: all(api.answers() for api in self.apis), "the front ends")
        wait_for(lambda: all(worker.is_ready() for worker in self._workers), "the workers")

    def strike(self, fault):
        index = self._rng.randrange(2) if fault == "kill front end" else self._busiest_worker()
        pause = self._rng.uniform(0.2, 2) * _LEASE_SECONDS
        worker = self._workers[index]
        if fault == "kill front end":
            self.apis[index].kill()
            self.apis[index] = self._start_api()
        elif fault == "kill store":
            self._fleet.store.kill()
            time.sleep(pause / 2)
            self._fleet.store.start()
        elif fault == "freeze worker":
            worker.freeze()
            time.sleep(pause + _LEASE_SECONDS / 2)
            worker.thaw()
        else:
            worker.kill() if fault == "kill worker" else worker.terminate()
            self._workers[index] = self._start_worker()

    def _busiest_worker(self):
        store, held = self._fleet.store.client, Counter()
        for queue in store.keys("*:queue:*"):
            for consumer in store.xinfo_consumers(queue, "workers"):
                held[int(consumer["name"].split("-")[-2])] += consumer["pending"]
        return max(range(2), key=lambda index: held[self._workers[index].pid])

    def _start_api(self):
        # Faults come so thickly that an innocent job can lose three workers before one token.
        return self._fleet.start_api(wait=False, max_attempts=8, **_PLUGINS)

    def _start_worker(self):
        return self._fleet.start_worker(
            wait=False,
            step_seconds=0.03,
            threads=1,
            lease_seconds=_LEASE_SECONDS,
            speculate=self._rng.choice(["ngram", "ngram", "off"]),
            max_batch=self._rng.choice([6, 16]),
            max_step_tokens=self._rng.choice([48, 256]),
            **_PLUGINS,
        )


def run_chaos(folder, card, *, jobs, faults, seed, scripted):
    rng = random.Random(seed)
    requests = make_requests(rng, jobs, longest=48 if scripted else 24)
    with Fleet(folder / "calm", card, scripted=scripted) as fleet, ThreadPoolExecutor(16) as pool:
        apis = [fleet.start_api(**_PLUGINS)]
        fleet.start_worker(**_PLUGINS)
        expected = list(pool.map(lambda request: request.fetch(apis), requests))

    plan = [FAULTS[number % len(FAULTS)] for number in range(faults)]
    rng.shuffle(plan)
    with Fleet(folder / "chaos", card, scripted=scripted) as fleet, ThreadPoolExecutor(64) as pool:
        saboteur, futures = Saboteur(fleet, rng), []
        for number, fault in enumerate(plan):
            # Each fault gets fresh requests, and strikes once they are generating.
            wave = requests[number * jobs // faults : (number + 1) * jobs // faults]
            futures += [pool.submit(request.fetch, saboteur.apis) for request in wave]
            _wait_for_generation(fleet, futures)
            saboteur.strike(fault)
            saboteur.wait_until_whole()
        replies = [future.result() for future in futures]
        differing = [i for i in range(jobs) if replies[i] != expected[i]]
        return _audit(fleet, jobs, Counter(plan), differing)


def _wait_for_generation(fleet, futures):
    store, deadlines = fleet.store.client, pool_key(fleet.pool, Kind.DEADLINES)

    def is_generating(job_id):
        job = pool_key(fleet.pool, Kind.JOB, job_id)
        return store.hmget(job, "status", "progressed") == ["in_progress", "1"]

    wait_for(
        lambda: (
            any(map(is_generating, store.zrange(deadlines, 0, -1)))
            or all(future.done() for future in futures)
        ),
        "a job to generate",
    )


def _audit(fleet, jobs, faults, differing):
    store = fleet.store.client
    logs = [
        [fields["e"][8:].startswith('["e"') for _, fields in store.xrange(key)]
        for key in store.keys(pool_key(fleet.pool, Kind.LOG, "*"))
    ]
    hashes = store.keys(pool_key(fleet.pool, Kind.JOB, "*"))
    return Outcome(
        jobs=jobs,
        faults=faults,
        failovers=sum(int(store.hget(key, "failovers")) for key in hashes),
        differing=differing,
        logs=len(logs),
        logs_without_one_ending=sum(sum(endings) != 1 or not endings[-1] for endings in logs),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--real", action="store_true", help="the model, not its scripted stand-in")
    options = vars(parser.parse_args())
    card, scripted = open_model(MODEL, weights=True), not options.pop("real")
    with tempfile.TemporaryDirectory() as folder:
        outcome = run_chaos(Path(folder), card, scripted=scripted, **options)
    print(outcome)
    sys.exit(0 if outcome.is_clean else 1)


if __name__ == "__main__":
    main()
