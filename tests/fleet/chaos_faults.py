"""The fleet of a chaos run, and what is done to it."""

import time
from collections import Counter

from harness.cluster import tell
from harness.waiting import wait_for
from tokenmill.broker.keys import Kind, pool_key

FAULTS = (
    *("kill worker", "freeze worker", "stop worker", "broken worker", "roll out"),
    *("kill front end", "kill store"),
)
PLUGINS = {"logits_processor": ["dry"]}
_LEASE_SECONDS = 1.0
# Two can run anything, so that one is left when the other is struck. The small one is too small
# for some prompts, and many replies outgrow it.
_KINDS = (PLUGINS, PLUGINS, {"kv_cache_tokens": 1024}, PLUGINS | {"kv_cache_tokens": 64})


def keys_of(stores, kind, *parts):
    """Those of every shard, each with the client of its store."""
    pattern = pool_key("*", kind, *parts)
    return [(store.client, key) for store in stores for key in store.client.keys(pattern)]


def _pid_of(worker_id):
    return int(worker_id.split("-")[-2])


class Saboteur:
    """Keeps two front ends and a worker of each kind, replacing what it breaks."""

    def __init__(self, fleet, rng, stores, shards):
        self._fleet = fleet
        self._stores = stores
        self._shards = shards
        self._rng = rng
        self.weights = 0
        self.apis = [self._start_api() for _ in range(2)]
        self._workers = self._start_workers()
        self._leaving = []
        self.wait_until_whole()

    def wait_until_whole(self):
        wait_for(lambda: all(api.answers() for api in self.apis), "the front ends")
        wait_for(lambda: all(worker.is_ready() for worker in self._workers), "the workers")

    def prepare(self, fault):
        if fault == "broken worker":
            # It has the most room, so it is the first to be woken.
            self._leaving = [self._start_worker(PLUGINS, is_broken=True, max_batch=48, wait=True)]
            wait_for(lambda: self._can_be_woken(self._leaving[0]), "the broken worker to join")
        elif fault == "roll out":
            self.weights += 1
            self._leaving, self._workers = self._workers, self._start_workers()

    def strike(self, fault):
        pause = self._rng.uniform(0.2, 2) * _LEASE_SECONDS
        if fault == "kill front end":
            self.apis[index := self._rng.randrange(2)].kill()
            self.apis[index] = self._start_api()
        elif fault == "kill store":
            (store := self._rng.choice(self._stores)).kill()
            time.sleep(pause / 2)
            store.start()
            if len(self._stores) > 1:
                wait_for(lambda: "cluster_state:ok" in tell(store, "INFO"), "the cluster")
        elif fault == "broken worker":
            assert self._leaving[0].wait() == 1, self._leaving[0].log
        elif fault == "roll out":
            # The small one first: its replies would end at its context, with none larger left.
            for workers in (self._leaving[-1:], self._leaving[:-1]):
                for worker in workers:
                    worker.terminate()
                assert [worker.wait() for worker in workers] == [0] * len(workers)
        elif fault == "freeze worker":
            worker = self._workers[self._some_busy_worker()]
            worker.freeze()
            time.sleep(pause + _LEASE_SECONDS / 2)
            worker.thaw()
        else:
            worker = self._workers[index := self._some_busy_worker()]
            worker.kill() if fault == "kill worker" else worker.terminate()
            self._workers[index] = self._start_worker(_KINDS[index])

    def _can_be_woken(self, worker):
        """A worker is ready some time before every shard knows its room and has it listening."""
        wakeable = [
            name
            for store, key in keys_of(self._stores, Kind.ROOM)
            for name in store.zrange(key, 0, -1)
            if _pid_of(name) == worker.pid
            and store.pubsub_shardchannels(f"{key.removesuffix(Kind.ROOM)}{Kind.WAKE}:{name}")
        ]
        return len(wakeable) == self._shards

    def _some_busy_worker(self):
        held = Counter()
        for store, queue in keys_of(self._stores, Kind.QUEUE, "*"):
            for consumer in store.xinfo_consumers(queue, "workers"):
                held[_pid_of(consumer["name"])] += consumer["pending"]
        odds = [held[worker.pid] + 0.001 for worker in self._workers]
        return self._rng.choices(range(len(odds)), odds)[0]

    def _start_api(self):
        # Faults come so thickly that an innocent job can lose three workers before one token.
        return self._fleet.start_api(wait=False, max_attempts=8, shards=self._shards, **PLUGINS)

    def _start_workers(self):
        """One by one, so that the small one is never the only one with its weights."""
        return [self._start_worker(kind, wait=True) for kind in _KINDS]

    def _start_worker(self, kind, **more):
        drawn = {
            "wait": False,
            "speculate": self._rng.choice(["ngram", "ngram", "off"]),
            "max_batch": self._rng.choice([6, 16]),
            "max_step_tokens": self._rng.choice([48, 256]),
        }
        return self._fleet.start_worker(
            step_seconds=0.03,
            threads=1,
            lease_seconds=_LEASE_SECONDS,
            weights=self.weights,
            **drawn | kind | more,
        )
