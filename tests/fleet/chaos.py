"""A seeded chaos run: the same requests on a fleet that keeps breaking and on a calm one.

    python -m tests.fleet.chaos --jobs 1000 --faults 50 --seed 1 [--real] [--shards 3]

The seed fixes the requests and the order of the faults. Where each fault lands is up to the clock.
"""

import argparse
import random
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from harness import MODEL
from harness.cluster import Cluster
from harness.fleet import Fleet
from harness.waiting import wait_for
from tests.fleet.chaos_clients import make_requests, steady, usage_in, weights_named_in
from tests.fleet.chaos_faults import FAULTS, PLUGINS, Saboteur, keys_of
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.catalog import open_model
from tokenmill.jobs import pool_of


@dataclass
class Outcome:
    jobs: int
    faults: Counter
    failovers: int
    outgrown: int
    """The jobs that a worker passed on for their length."""
    faulted: int
    """The jobs that a broken worker failed and handed back."""
    finished_by_draining: int
    """The jobs that old workers kept at a roll-out."""
    weights: int
    """How many the replies name."""
    differing: list[int]
    """The requests that failed, or whose reply is not that of a calm worker with its weights."""
    logs: int
    logs_without_one_ending: int
    usage: Counter
    """As the fleet has counted it."""
    usage_in_replies: Counter

    @property
    def is_clean(self):
        is_counted = self.logs == self.jobs and self.usage == self.usage_in_replies
        return is_counted and not (self.differing or self.logs_without_one_ending)


def run_chaos(folder, card, *, jobs, faults, seed, scripted, shards=1):
    """With several shards, the store is a cluster of three."""
    rng = random.Random(seed)
    requests = make_requests(rng, jobs, longest=48 if scripted else 24)
    plan = [FAULTS[number % len(FAULTS)] for number in range(faults)]
    rng.shuffle(plan)
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(folder)) if shards > 1 else None
        url = cluster and (cluster.wait_until_up() or cluster.url)
        fleet = stack.enter_context(Fleet(folder / "chaos", card, scripted=scripted, redis_url=url))
        stores = cluster.primaries if cluster else [fleet.store]
        pool = stack.enter_context(ThreadPoolExecutor(64))
        saboteur, futures = Saboteur(fleet, rng, stores, shards), []
        for number, fault in enumerate(plan):
            # Each fault gets fresh requests, and strikes once they are generating.
            saboteur.prepare(fault)
            wave = requests[number * jobs // faults : (number + 1) * jobs // faults]
            futures += [pool.submit(request.fetch, saboteur.apis) for request in wave]
            _wait_for_generation(stores, futures)
            saboteur.strike(fault)
            saboteur.wait_until_whole()
        replies = [_reply_of(future) for future in futures]
        found = _audit(fleet, stores) | {"usage": _read_usage(saboteur.apis[0])}

    answered = (reply for reply in replies if not isinstance(reply, Exception))
    found["usage_in_replies"] = sum(map(usage_in, answered), Counter())
    replies = steady(replies)

    names = [weights_named_in(reply) for reply in replies]
    expected = {}
    with Fleet(folder / "calm", card, scripted=scripted) as fleet, ThreadPoolExecutor(16) as pool:
        apis = [fleet.start_api(**PLUGINS)]
        for weights in range(saboteur.weights + 1):
            worker, name = fleet.start_worker(weights=weights, **PLUGINS), fleet.name_of(weights)
            share = [request for request in requests if names[request.number] == {name}]
            calm = pool.map(lambda request: (request.number, steady(request.fetch(apis))), share)
            expected.update(calm)
            worker.terminate()
            worker.wait()
    differing = [i for i in range(jobs) if i not in expected or replies[i] != expected[i]]
    weights = len(set().union(*names))
    return Outcome(jobs=jobs, faults=Counter(plan), weights=weights, differing=differing, **found)


def _reply_of(future):
    if error := future.exception():
        print(repr(error), file=sys.stderr)
    return error or future.result()


def _wait_for_generation(stores, futures):
    def is_generating(store, job_id):
        job = pool_key(pool_of(job_id), Kind.JOB, job_id)
        return store.hmget(job, "status", "progressed") == ["in_progress", "1"]

    wait_for(
        lambda: (
            any(
                is_generating(store, job)
                for store, key in keys_of(stores, Kind.DEADLINES)
                for job in store.zrange(key, 0, -1)
            )
            or all(future.done() for future in futures)
        ),
        "a job to generate",
    )


def _read_usage(api):
    rows = wait_for(lambda: api.http.get("/v1/usage").json().get("data"), "the usage")
    names = "requests", "prompt_tokens", "cached_tokens", "output_tokens"
    return Counter({name: sum(row[name] for row in rows) for name in names})


def _audit(fleet, stores):
    logs = [
        [fields["e"][8:].startswith('["e"') for _, fields in store.xrange(key)]
        for store, key in keys_of(stores, Kind.LOG, "*")
    ]
    jobs = [
        store.hmget(key, "failovers", "affinity") for store, key in keys_of(stores, Kind.JOB, "*")
    ]
    kept = re.findall(r"finishing (\d+) jobs", "".join(worker.log for worker in fleet.workers))
    return {
        "failovers": sum(int(failovers) for failovers, _ in jobs),
        "outgrown": sum(";context=" in affinity for _, affinity in jobs),
        "faulted": sum(";not=" in affinity for _, affinity in jobs),
        "finished_by_draining": sum(map(int, kept)),
        "logs": len(logs),
        "logs_without_one_ending": sum(sum(each) != 1 or not each[-1] for each in logs),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--real", action="store_true", help="the model, not its scripted stand-in")
    options = vars(parser.parse_args())
    card, scripted = open_model(MODEL, weights=True), not options.pop("real")
    with tempfile.TemporaryDirectory() as folder:
        outcome = run_chaos(Path(folder), card, scripted=scripted, **options)
    print(outcome)
    sys.exit(0 if outcome.is_clean else 1)


if __name__ == "__main__":
    main()
