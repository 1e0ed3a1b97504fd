"""Keeps a front end's keys and models as the roster has them."""

import asyncio
import math
import time
from collections.abc import Collection
from contextlib import suppress

from tokenmill.broker.roster import FOLLOW_SECONDS, Offer, Roster, put_offers, read_roster
from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill_api.http.auth import Keys
from tokenmill_api.jobs.lineup import Lineup, ModelKeeper
from tokenmill_api.jobs.pools import Pools
from tokenmill_api.jobs.sweeping import keep_sweeping
from tokenmill_api.webhooks.outboxes import Outboxes

_OFFER_SECONDS = 30
_MODELS_SECONDS = 0.1


class Follower:
    def __init__(
        self, store: Store, keys: Keys, models: ModelKeeper, pools: Pools, hooked: Collection[str]
    ) -> None:
        """`hooked` are the tenants that have a webhook."""
        self.roster = Roster()
        self.keys = keys
        self.models = models
        self._store = store
        self._pools = pools
        self._hooked = hooked
        self._lineup: Lineup | None = None
        self._offered_at = -math.inf
        # So that a slow look never undoes a later one.
        self._reading, self._arranging = asyncio.Lock(), asyncio.Lock()

    async def start(self) -> None:
        with suppress(StoreUnavailable):
            await self.read()
            await self.models.start(self._store, self.roster)
            await self.arrange_models()

    async def run(self) -> None:
        """Until it is cancelled. Apart, so that no model or shard holds up a key's revocation."""
        await asyncio.gather(
            keep_sweeping("the keys", self.read, lambda: FOLLOW_SECONDS),
            keep_sweeping("the models", self.arrange_models, lambda: _MODELS_SECONDS),
        )

    async def read(self) -> None:
        async with self._reading:
            self.roster = await read_roster(self._store, self.roster)
            self.keys.follow(self.roster)

    async def arrange_models(self) -> None:
        async with self._arranging:
            await self.models.follow(self._store, self.roster)
            lineup = self.models.lineup
            if lineup is not self._lineup or time.monotonic() > self._offered_at + _OFFER_SECONDS:
                await self._offer(lineup)
            if lineup is not self._lineup:
                self._pools.arrange(lineup)
                await self._prepare_pools(lineup)
                self._lineup = lineup

    async def _prepare_pools(self, lineup: Lineup) -> None:
        with suppress(StoreUnavailable):  # sweeps and chores do both as well, a little later
            for pool in self._pools:
                await pool.add_shards()
            if self._hooked:  # so that events are kept even before chores know a pool
                await Outboxes(self._store, lineup.pool_ids, self._hooked).watch()

    async def _offer(self, lineup: Lineup) -> None:
        cards = (model.card for model in lineup.served)
        await put_offers(
            self._store, {it.pool: Offer(name=it.name, at=time.time()) for it in cards}
        )
        self._offered_at = time.monotonic()
