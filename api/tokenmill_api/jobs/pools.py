"""The models behind this front end, found by name or by a job's id."""

import asyncio
from collections.abc import Iterator, Sequence

from tokenmill.broker.producer import JobState
from tokenmill.broker.shards import is_shard_of
from tokenmill.broker.store import Store
from tokenmill.errors import RequestError
from tokenmill.jobs import pool_of
from tokenmill_api.jobs.lineup import Lineup
from tokenmill_api.jobs.pool import Pool as Pool
from tokenmill_api.prompting.served import ServedModel

_SPARE_CONNECTION_SECONDS = 3


class Pools:
    """Its tables are replaced and never changed, so any thread may look a pool up."""

    def __init__(self, store: Store, models: Sequence[ServedModel], num_shards: int = 1) -> None:
        self.store = store
        self._num_shards = num_shards
        self._by_id: dict[str, Pool] = {}
        self._has_changed = asyncio.Event()
        self.arrange(Lineup(models))

    def __iter__(self) -> Iterator[Pool]:
        """With those of removed models that still have jobs."""
        return iter(self._by_id.values())

    @property
    def served(self) -> list[Pool]:
        return list(self._by_name.values())

    @property
    def default(self) -> str | None:
        """The name of the model for a request that names none."""
        by_name, lineup = self._by_name, self._lineup
        if lineup.default in (*by_name, *lineup.loading):
            return lineup.default
        return next(iter(by_name)) if len(by_name) == 1 else None

    @property
    def shards(self) -> list[str]:
        return [shard for pool in self for shard in pool.producer.shards]

    def arrange(self, lineup: Lineup) -> None:
        pools = {}
        for model in (*lineup.served, *lineup.removed):
            pool = self._by_id.get(model.card.pool) or Pool(self.store, model, self._num_shards)
            if pool.model is not model:
                pool.change_model(model)
            pools[pool.id] = pool
        # A model whose name is added anew keeps its jobs readable while the new one loads.
        pools |= {pool.id: pool for pool in self if pool.model.card.name in lineup.loading}
        self._by_id, self._lineup = pools, lineup
        self._by_name = {model.card.name: pools[model.card.pool] for model in lineup.served}
        self._has_changed.set()

    async def run(self) -> None:
        """Runs every pool until it is cancelled."""
        running: dict[Pool, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._close_spare_connections())
            while True:
                self._has_changed.clear()
                for pool in running.keys() - set(self):
                    running.pop(pool).cancel()
                running |= {it: tasks.create_task(it.run()) for it in self if it not in running}
                await self._has_changed.wait()

    async def _close_spare_connections(self) -> None:
        while True:
            await asyncio.sleep(_SPARE_CONNECTION_SECONDS)
            await self.store.close_spare_connections()

    def serves(self, model: str) -> bool:
        return model in self._by_name

    def named(self, model: str | None) -> Pool:
        """The pool for a request's `model`, which may be left out if there is a default."""
        by_name, lineup = self._by_name, self._lineup
        model = self.default if model is None else model
        if model in by_name:
            return by_name[model]
        if model in lineup.loading:
            message = f"The model {model!r} has been added, and is not loaded here yet."
            raise RequestError(message, status=503, code="model_loading", retry_after=1)
        served = f"This server has: {', '.join(by_name) or 'no model'}."
        if model is None:
            raise RequestError(f"'model' is required. {served}", param="model")
        raise RequestError(
            f"The model {model[:200]!r} does not exist. {served}",
            param="model",
            status=404,
            code="model_not_found",
        )

    def of_job(self, job_id: str) -> Pool | None:
        shard = pool_of(job_id)
        return self.of_shard(shard) if shard else None

    def of_shard(self, shard: str) -> Pool | None:
        found = (pool for pool in self if is_shard_of(pool.id, shard))
        return self._by_id.get(shard) or next(found, None)

    async def find(self, job_id: str, tenant: str | None) -> tuple[Pool, JobState] | None:
        """Another tenant's job looks the same as one that does not exist. None sees them all."""
        pool = self.of_job(job_id)
        state = await pool.producer.state(job_id) if pool else None
        return (pool, state) if pool and state and tenant in (None, state.tenant) else None
