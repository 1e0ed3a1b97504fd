"""The models that a process has open: those of its flags, as the roster has changed them."""

import asyncio
import logging
import math
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from tokenmill.broker.roster import Roster, StoredModel, holds_jobs
from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill.catalog import split_model
from tokenmill.settings import SubmitterSettings
from tokenmill_api.prompting.overrides import values_for
from tokenmill_api.prompting.served import ServedModel, open_models

logger = logging.getLogger(__name__)

# A front end that has yet to hear of a removal may still take a job.
_GRACE_SECONDS = 60
_RECHECK_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Lineup:
    served: Sequence[ServedModel]
    removed: Sequence[ServedModel] = ()
    """They take no requests, but have jobs that are running or can still be read."""
    loading: Collection[str] = ()
    """The names of those that are added, and not open here yet."""
    default: str | None = None
    """For a request that names none, so that adding a second model breaks no client."""
    other_pools: Collection[str] = ()
    """Of the roster's models, whether or not they are open."""

    @property
    def pool_ids(self) -> set[str]:
        return {model.card.pool for model in (*self.served, *self.removed)} | {*self.other_pools}


class ModelKeeper:
    """Opens and closes models. Any thread may read its `lineup`."""

    def __init__(
        self, settings: SubmitterSettings, flagged: Sequence[ServedModel], memory_seconds: float = 0
    ) -> None:
        self.lineup = Lineup(list(flagged))
        self._settings = settings
        self._memory_seconds = memory_seconds
        self._flagged = {model.card.name: model for model in flagged}
        self._opened: dict[str, ServedModel] = {}  # by id, as are the next two
        self._opening: dict[str, asyncio.Task[None]] = {}
        self._failed_at: dict[str, float] = {}
        self._emptied: set[StoredModel] = set()
        self._checked_at = -math.inf

    def open(self, flag: str) -> ServedModel:
        """Blocks. Raises StartupError with the reason why the model cannot be served."""
        settings = self._settings
        [model] = open_models(
            [flag],
            settings.logits_processor,
            settings.max_model_len,
            self._memory_seconds,
            settings.engine,
            chat_templates=values_for(flag, settings.chat_template),
            reply_formats=values_for(flag, settings.reply_format),
        )
        return model

    def source_of(self, name: str) -> str | None:
        """As this process's `--model` has it."""
        return dict(map(split_model, self._settings.model)).get(name)

    def adopt(self, stored: StoredModel, model: ServedModel) -> None:
        """Spares `follow` from opening it again."""
        self._opened.setdefault(stored.id, model)

    async def start(self, store: Store, roster: Roster) -> None:
        """`follow`, for a process that is not to serve before its models are open."""
        for name in self._flagged.keys() & roster.models.keys():
            stored = roster.models[name]
            change = "removed it" if stored.is_removed else f"replaced it with {stored.source}"
            logger.warning("--model names %s, but an admin has %s", name, change)
        await self.follow(store, roster)
        await asyncio.gather(*self._opening.values())
        await self.follow(store, roster)

    async def follow(self, store: Store, roster: Roster) -> None:
        """Begins to open what is missing. A later call puts that in the lineup."""
        if time.monotonic() > self._checked_at + _RECHECK_SECONDS:
            self._checked_at = time.monotonic()
            with suppress(StoreUnavailable):
                stored = roster.models.values()
                self._emptied = {model for model in stored if await _is_emptied(store, model)}
        wanted = [model for model in roster.models.values() if model not in self._emptied]
        by_id = {model.id: model for model in wanted if model.source}
        self._opened = {key: model for key, model in self._opened.items() if key in by_id}
        for key in by_id.keys() - self._opened.keys() - self._opening.keys():
            if time.monotonic() > self._failed_at.get(key, -math.inf) + _RECHECK_SECONDS:
                self._opening[key] = asyncio.create_task(self._open_aside(by_id[key]))
        if (lineup := self._line_up(roster.models, wanted)) != self.lineup:
            self.lineup = lineup

    def _line_up(self, stored: Mapping[str, StoredModel], wanted: list[StoredModel]) -> Lineup:
        served = [model for name, model in self._flagged.items() if name not in stored]
        removed, loading = list[ServedModel](), []
        for each in sorted(wanted, key=lambda each: each.at):
            model = self._opened.get(each.id) if each.source else self._flagged.get(each.name)
            if model:
                (removed if each.is_removed else served).append(model)
            elif not each.is_removed:
                loading.append(each.name)
        default = next(iter(self._flagged)) if len(self._flagged) == 1 else None
        return Lineup(served, removed, loading, default, {each.pool for each in stored.values()})

    async def _open_aside(self, stored: StoredModel) -> None:
        try:
            self.adopt(stored, await asyncio.to_thread(self.open, stored.flag))
        except Exception as error:  # the other models go on
            self._failed_at[stored.id] = time.monotonic()
            logger.error("cannot open the model %s, and will try again: %s", stored.flag, error)
        finally:
            del self._opening[stored.id]


async def _is_emptied(store: Store, model: StoredModel) -> bool:
    is_long_gone = model.is_removed and time.time() > model.at + _GRACE_SECONDS
    return is_long_gone and not await holds_jobs(store, model.pool)
