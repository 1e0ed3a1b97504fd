"""One model behind this front end, with the shards of its queue."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from tokenmill.broker.feed import EndWatch, Feed
from tokenmill.broker.fleet import PoolState, Unserved, WorkerReport, read_pool
from tokenmill.broker.log import LogReader
from tokenmill.broker.prefixes import Prefix
from tokenmill.broker.producer import JobState, Producer
from tokenmill.broker.shards import add_shards, shard_of
from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill.broker.subscriber import Subscriber
from tokenmill.jobs import Job, Status, pool_of
from tokenmill_api.jobs.routing import ShardRouter
from tokenmill_api.jobs.sweeping import keep_sweeping
from tokenmill_api.prompting.served import ServedModel

logger = logging.getLogger(__name__)

# A large fleet has many front ends, and costs more to look at, so each of them looks less often.
_SWEEP_SECONDS, _LONGEST_SWEEP_SECONDS, _SWEEP_SECONDS_A_WORKER = 0.5, 5.0, 0.01
_NEARLY_FULL_JOBS = 10_000
_FRESH_SECONDS = 0.05


class Pool:
    def __init__(self, store: Store, model: ServedModel, num_shards: int = 1) -> None:
        """It also uses any further shards that the store lists."""
        self.model = model
        self.id = model.card.pool
        fingerprints = {model.card.fingerprint: model.card.exact_fingerprint}
        self.producer = Producer(store, self.id, fingerprints)
        self._store = store
        self._num_shards = num_shards
        self._subscribers: dict[str, Subscriber] = {}
        self._has_new_subscriber = asyncio.Event()
        self._router = ShardRouter()
        self._hang_ups: set[str] = set()
        self._has_strangers_only = False
        self._last_state, self._read_at = PoolState([], []), -math.inf
        self._logged: set[tuple[str, str]] = set()

    def change_model(self, model: ServedModel) -> None:
        """To another of the same name. Streams that are open go on."""
        shards, card = self.producer.shards, model.card
        self.model = model
        self.producer = Producer(self._store, self.id, {card.fingerprint: card.exact_fingerprint})
        self.producer.shards = shards

    def follow(self, job_id: str, *, is_stream: bool = True) -> Feed:
        shard = shard_of(self.id, job_id)
        return Feed(self._store, self._subscriber(shard), shard, job_id, is_stream=is_stream)

    async def wait_for_end(self, job_id: str) -> None:
        shard = shard_of(self.id, job_id)
        await EndWatch(self._store, self._subscriber(shard), shard, job_id).wait()

    def read(self, job_id: str) -> LogReader:
        return LogReader(self._store, shard_of(self.id, job_id), job_id)

    @property
    def served_shards(self) -> list[str]:
        """Only the first while all workers are of release 1, which knows no other."""
        workers = self._last_state.workers
        is_release_1 = workers and not any(each.abilities for each in workers)
        return [self.id] if is_release_1 else self.producer.shards

    def shard_for(self, prefixes: Sequence[Prefix]) -> str:
        return self._router.choose(self.served_shards, prefixes, self.producer.shards_away)

    async def queue_limit(self, job: Job, limit: int) -> int:
        """What the other shards leave of a lane's limit to the job's own."""
        if len(self.producer.shards) == 1:
            return limit
        lanes, index = self._last_state.lanes, job.lane.priority
        is_nearly_full = not lanes or lanes[index].unfinished + _NEARLY_FULL_JOBS > limit
        if is_nearly_full and not self.producer.shards_away:
            with suppress(StoreUnavailable):  # the job's own shard may be there all the same
                await self.state()
        shards, own = self._last_state.shards, shard_of(self.id, job.id)
        return limit - sum(each[index].unfinished for name, each in shards.items() if name != own)

    async def add_shards(self) -> None:
        """Has the store list as many as were asked for, and any that it has lost."""
        self.producer.shards = await add_shards(self._store, self.producer.shards, self._num_shards)

    async def state(self) -> PoolState:
        """Also brings the model's `fleet_context` and `fleet_refusals` up to date."""
        self._read_at = time.monotonic()
        state = self._last_state = await read_pool(self._store, self.id)
        if len(state.shards) >= len(self.producer.shards):
            self.producer.shards = list(state.shards)
        # Just after an outage, the ablest worker may only be the last to reconnect.
        workers = list(filter(self._takes_jobs, state.workers)) if self._is_settled else []
        self.model.fleet_context.observe(
            max((each.max_model_len for each in workers), default=None)
        )
        self.model.fleet_refusals.observe(
            each.abilities.refusals if each.abilities else {} for each in workers
        )
        return state

    async def look_for_workers(self) -> None:
        """Finds the first worker without waiting for the next sweep."""
        is_due = time.monotonic() - self._read_at > _FRESH_SECONDS
        if is_due and self._is_settled and not self.model.fleet_context.is_live:
            await self.state()

    def why_waiting(self, job: JobState) -> dict[str, str] | None:
        """For a job that no live worker can run, as of the last sweep."""
        state = self._last_state
        if job.status is not Status.QUEUED or not state.lanes:
            return None
        if not state.workers:
            return {"code": "no_worker", "message": "No worker of this model is running."}
        for line in state.unserved:
            if (line.lane, line.affinity) == (job.lane, job.affinity):
                return {"code": line.code, "message": line.message}
        return None

    async def abandon(self, job_id: str) -> None:
        """Cancels a job whose client has gone: now, or once the store is back."""
        try:
            await self.producer.cancel(job_id)
        except StoreUnavailable:
            self._hang_ups.add(job_id)
        else:
            self._hang_ups.discard(job_id)

    @contextmanager
    def abandoning_in_outage(self, job_id: str) -> Iterator[None]:
        """For a job that may be queued although its client gets a 503, and never learns its id."""
        try:
            yield
        except StoreUnavailable:
            self._hang_ups.add(job_id)
            raise

    async def run(self) -> None:
        """Delivers to feeds and keeps the pool in order, until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._repeat(self._survey))
            started: set[str] = set()
            while True:
                for shard in self._subscribers.keys() - started:
                    started.add(shard)
                    tasks.create_task(self._subscribers[shard].run())
                    tasks.create_task(self._repeat(partial(self._sweep, shard)))
                self._has_new_subscriber.clear()
                await self._has_new_subscriber.wait()

    @property
    def _is_settled(self) -> bool:
        return self._store.is_settled(self.id)

    def _subscriber(self, shard: str) -> Subscriber:
        if shard not in self._subscribers:
            self._subscribers[shard] = Subscriber(self._store, shard)
            self._has_new_subscriber.set()
        return self._subscribers[shard]

    async def _repeat(self, duty: Callable[[], Awaitable[None]]) -> None:
        await keep_sweeping(self.model.card.name, duty, self._sweep_seconds)

    def _sweep_seconds(self) -> float:
        seconds = len(self._last_state.workers) * _SWEEP_SECONDS_A_WORKER
        return min(max(seconds, _SWEEP_SECONDS), _LONGEST_SWEEP_SECONDS)

    async def _sweep(self, shard: str) -> None:
        try:
            await self.producer.sweep(shard)
        except StoreUnavailable:
            self.producer.shards_away.add(shard)
            raise
        self.producer.shards_away.discard(shard)
        for job_id in [each for each in self._hang_ups if pool_of(each) == shard]:
            await self.abandon(job_id)

    async def _survey(self) -> None:
        for shard in self.producer.shards:
            self._subscriber(shard)
        state = await self.state()
        if len(state.shards) < max(self._num_shards, len(self.producer.shards)):
            await self.add_shards()
        self._warn_of_strangers(state.workers)
        self._warn_of_unserved(state.unserved)

    def _takes_jobs(self, worker: WorkerReport) -> bool:
        return not worker.is_draining and self._has_this_model(worker)

    def _has_this_model(self, worker: WorkerReport) -> bool:
        card = self.model.card
        if worker.abilities:
            return worker.abilities.fingerprint == card.fingerprint
        return worker.fingerprint == card.exact_fingerprint

    def _warn_of_unserved(self, lines: Sequence[Unserved]) -> None:
        for line in lines:
            if (line.lane, line.message) not in self._logged:
                message = "%d %s jobs of %s cannot run: %s"
                logger.warning(message, line.jobs, line.lane, self.model.card.name, line.message)
        self._logged = {(line.lane, line.message) for line in lines}

    def _warn_of_strangers(self, workers: Sequence[WorkerReport]) -> None:
        strangers_only = bool(workers) and not any(map(self._has_this_model, workers))
        if strangers_only and not self._has_strangers_only:
            logger.warning(
                "every worker of %s has another config or tokenizer than this front end, "
                "whose jobs fail unless one that matches arrives",
                self.model.card.name,
            )
        self._has_strangers_only = strangers_only
