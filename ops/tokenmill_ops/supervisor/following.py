"""Keeps a pool of workers for each model: those of the flags, as the roster has changed them."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from tokenmill.broker.fleet import read_pool
from tokenmill.broker.roster import FOLLOW_SECONDS, Roster, read_roster
from tokenmill.broker.store import Store
from tokenmill.catalog import pool_for, split_model
from tokenmill.errors import StartupError
from tokenmill_ops.supervisor.planner import Planner
from tokenmill_ops.supervisor.pool import WorkerPool

logger = logging.getLogger(__name__)

# A front end that has yet to hear of a removal may still take a job. The model's workers stay for
# as long as that usually takes, and its queues are watched for much longer.
_LINGER_SECONDS = 2 * FOLLOW_SECONDS
_WATCH_SECONDS = 120


@dataclass(frozen=True, slots=True)
class _Model:
    """Equal for as long as the same workers can serve it."""

    id: str
    """The roster's, or empty for a --model."""
    name: str
    flag: str
    """As a value of --model."""
    pool: str = field(compare=False)
    is_removed: bool = field(default=False, compare=False)


class ModelFollower:
    def __init__(self, planner: Planner, flagged: Sequence[str]) -> None:
        """Raises StartupError if the machine is too small for the `flagged` models."""
        self.roster = Roster()
        self.flagged_pools = planner.divide(flagged)
        self.pools: list[WorkerPool] = []
        """Empty until the roster has been read. With those whose workers are still stopping."""
        self._planner = planner
        self._flagged = [_Model("", split_model(it)[0], it, pool_for(it)) for it in flagged]
        self._staffed: dict[_Model, WorkerPool] = {}
        self._causes: dict[_Model, str] = {}  # as last logged, for those that have no pool
        self._removed_at: dict[_Model, float] = {}
        self._emptied: set[_Model] = set()
        self.has_begun = False

    async def follow(self, store: Store) -> None:
        """Makes the pools that are missing, and retires those that are no longer needed."""
        self.roster = await read_roster(store, self.roster)
        models = self._models()
        needed = [it for it in models if not it.is_removed or await self._is_busy(store, it)]
        if not self.has_begun:
            self._begin([model for model in models if not model.is_removed])
        for model in self._staffed.keys() - set(needed):
            logger.info("stopping the workers of %s, which an admin has removed", model.name)
            self._staffed.pop(model).retire()
        self.pools = [pool for pool in self.pools if pool.children or not pool.is_retired]
        for model in needed:
            if model not in self._staffed:
                self._staff(model)
        if any(model.id or model.is_removed for model in models):
            # An admin's change must not end the fleet, and must be undone through it.
            for pool in self.pools:
                pool.forgive_failures()

    def _models(self) -> list[_Model]:
        models = {model.name: model for model in self._flagged}
        for stored in sorted(self.roster.models.values(), key=lambda stored: stored.at):
            name = stored.name
            if stored.source:
                models[name] = _Model(stored.id, name, stored.flag, stored.pool, stored.is_removed)
            elif flagged := models.get(name):
                models[name] = _Model("", name, flagged.flag, flagged.pool, is_removed=True)
        return list(models.values())

    async def _is_busy(self, store: Store, removed: _Model) -> bool:
        if removed in self._emptied:
            return False
        noticed_at = self._removed_at.setdefault(removed, time.monotonic())
        seconds = time.monotonic() - noticed_at
        if (await read_pool(store, removed.pool)).unfinished:
            return True
        if seconds > _WATCH_SECONDS:
            self._emptied.add(removed)
        return removed in self._staffed and seconds < _LINGER_SECONDS

    def _begin(self, served: list[_Model]) -> None:
        """No worker runs yet, so the machine can be divided evenly."""
        if served == self._flagged:
            self._staffed = dict(zip(served, self.flagged_pools, strict=True))
        elif served:
            with suppress(StartupError):  # they are then added one by one, as far as they fit
                pools = self._planner.divide([model.flag for model in served])
                self._staffed = dict(zip(served, pools, strict=True))
        self.pools, self.has_begun = list(self._staffed.values()), True

    def _staff(self, model: _Model) -> None:
        try:
            pool = self._planner.add(model.flag, self.pools)
        except StartupError as error:
            if self._causes.get(model) != str(error):
                self._causes[model] = str(error)
                logger.warning("%s gets no workers here, and its jobs wait: %s", model.name, error)
            return
        logger.info("now running workers for %s, at most %d", model.name, pool.policy.max_workers)
        self._causes.pop(model, None)
        self._staffed[model] = pool
        self.pools.append(pool)
