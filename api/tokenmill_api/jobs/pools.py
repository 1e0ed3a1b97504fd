"""The models behind this front end, each with its queue."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tokenmill.broker.feed import Feed
from tokenmill.broker.fleet import PoolState, Unserved, WorkerReport, read_pool
from tokenmill.broker.log import LogReader
from tokenmill.broker.producer import JobState, Producer
from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill.broker.subscriber import Subscriber
from tokenmill.errors import RequestError
from tokenmill.jobs import Status, pool_of
from tokenmill_api.prompting.served import ServedModel

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.5
_SPARE_CONNECTION_SECONDS = 3
_FRESH_SECONDS = 0.05


class Pool:
    def __init__(self, store: Store, model: ServedModel) -> None:
        self.model = model
        self.id = model.card.pool
        fingerprints = {model.card.fingerprint: model.card.exact_fingerprint}
        self.producer = Producer(store, self.id, fingerprints)
        self._store = store
        self._subscriber = Subscriber(store, self.id)
        self._hang_ups: set[str] = set()
        self._has_strangers_only = False
        self._last_state, self._read_at = PoolState([], []), -math.inf
        self._logged: set[tuple[str, str]] = set()

    def follow(self, job_id: str) -> Feed:
        return Feed(self._store, self._subscriber, self.id, job_id)

    def read(self, job_id: str) -> LogReader:
        return LogReader(self._store, self.id, job_id)

    async def state(self) -> PoolState:
        """Also brings the model's `fleet_context` and `fleet_refusals` up to date."""
        self._read_at = time.monotonic()
        state = self._last_state = await read_pool(self._store, self.id)
        # Just after an outage, the ablest worker may only be the last to reconnect.
        workers = list(filter(self._takes_jobs, state.workers)) if self._store.settled else []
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
        if is_due and self._store.settled and not self.model.fleet_context.is_live:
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
        await asyncio.gather(self._subscriber.run(), self._tend())

    async def _tend(self) -> None:
        while True:
            try:
                with suppress(StoreUnavailable):
                    await self.producer.sweep()
                    for job_id in list(self._hang_ups):
                        await self.abandon(job_id)
                    state = await self.state()
                    self._warn_of_strangers(state.workers)
                    self._warn_of_unserved(state.unserved)
            except Exception:
                logger.exception("the sweep of %s failed", self.model.card.name)
            await asyncio.sleep(_SWEEP_SECONDS)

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


class Pools:
    def __init__(self, store: Store, models: Sequence[ServedModel]) -> None:
        self._store = store
        self._by_name = {model.card.name: Pool(store, model) for model in models}
        self._by_id = {pool.id: pool for pool in self}

    def __iter__(self) -> Iterator[Pool]:
        return iter(self._by_name.values())

    async def run(self) -> None:
        """Runs every pool until it is cancelled."""
        await asyncio.gather(self._close_spare_connections(), *(pool.run() for pool in self))

    async def _close_spare_connections(self) -> None:
        while True:
            await asyncio.sleep(_SPARE_CONNECTION_SECONDS)
            await self._store.close_spare_connections()

    def named(self, model: str | None) -> Pool:
        """The pool for a request's `model`, which may be left out when there is only one."""
        if model is None and len(self._by_name) == 1:
            return next(iter(self))
        if model in self._by_name:
            return self._by_name[model]
        served = f"This server has: {', '.join(self._by_name)}."
        if model is None:
            raise RequestError(f"'model' is required. {served}", param="model")
        raise RequestError(
            f"The model {model[:200]!r} does not exist. {served}",
            param="model",
            status=404,
            code="model_not_found",
        )

    def of_job(self, job_id: str) -> Pool | None:
        return self._by_id.get(pool_of(job_id) or "")

    async def find(self, job_id: str, tenant: str) -> tuple[Pool, JobState] | None:
        """Another tenant's job looks the same as one that does not exist."""
        pool = self.of_job(job_id)
        state = await pool.producer.state(job_id) if pool else None
        return (pool, state) if pool and state and state.tenant == tenant else None
