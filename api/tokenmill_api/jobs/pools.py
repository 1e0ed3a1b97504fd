"""The models behind this front end, each with its queue."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from tokenmill.broker.feed import Feed
from tokenmill.broker.fleet import PoolState, read_pool
from tokenmill.broker.log import LogReader
from tokenmill.broker.producer import JobState, Producer
from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill.broker.subscriber import Subscriber
from tokenmill.errors import RequestError
from tokenmill.jobs import pool_of
from tokenmill_api.prompting.served import ServedModel

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.5
_SPARE_CONNECTION_SECONDS = 3


class Pool:
    def __init__(self, store: Store, model: ServedModel) -> None:
        self.model = model
        self.id = model.card.pool
        self.producer = Producer(store, self.id)
        self._store = store
        self._subscriber = Subscriber(store, self.id)
        self._hang_ups: set[str] = set()
        self._has_strangers_only = False

    def follow(self, job_id: str) -> Feed:
        return Feed(self._store, self._subscriber, self.id, job_id)

    def read(self, job_id: str) -> LogReader:
        return LogReader(self._store, self.id, job_id)

    async def state(self) -> PoolState:
        return await read_pool(self._store, self.id)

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
                    await self._check_fingerprints()
            except Exception:
                logger.exception("the sweep of %s failed", self.model.card.name)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _check_fingerprints(self) -> None:
        card = self.model.card
        fingerprints = {worker.fingerprint for worker in (await self.state()).workers}
        strangers_only = bool(fingerprints) and card.fingerprint not in fingerprints
        if strangers_only and not self._has_strangers_only:
            logger.warning(
                "every worker of %s has another config or tokenizer than this front end, "
                "whose jobs fail unless one that matches arrives",
                card.name,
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
