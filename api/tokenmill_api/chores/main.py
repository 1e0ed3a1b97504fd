"""`tokenmill chores`: checks the stores, reads the models and works until a signal."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from redis import Redis

from tokenmill.broker.producer import Terms
from tokenmill.broker.roster import FOLLOW_SECONDS, Roster, read_roster
from tokenmill.broker.store import Store, StoreUnavailable, check_store
from tokenmill.logs import configure_logging
from tokenmill.settings import ChoresSettings
from tokenmill_api.batches.feeding import Feeder
from tokenmill_api.chores.connection import connect
from tokenmill_api.chores.dispatcher import ChoreDispatcher
from tokenmill_api.chores.duties import ledger_duties
from tokenmill_api.chores.runner import POLL_SECONDS, ChoreRunner, Duty, RunningChores
from tokenmill_api.files.storage import Storage
from tokenmill_api.jobs.lineup import ModelKeeper
from tokenmill_api.jobs.pools import Pools
from tokenmill_api.jobs.sweeping import keep_sweeping
from tokenmill_api.ledger.agenda import Agenda, Chore, ChoreLease
from tokenmill_api.ledger.ledger import Ledger
from tokenmill_api.prompting.served import open_models
from tokenmill_api.webhooks.delivery import Webhooks, open_session
from tokenmill_api.webhooks.destinations import Destination, parse_destinations
from tokenmill_api.webhooks.outboxes import Outboxes

logger = logging.getLogger(__name__)

# With no webhook, a look at the outboxes only forgets the tenants that once had one.
_UNHOOKED_POLL_SECONDS = 15
# A row that is refused is refused for good, so the largest worker gets this long to come back.
_LARGEST_WORKER_SECONDS = 600
_WORKER_POLL_SECONDS = 5


def run(settings: ChoresSettings) -> None:
    """Blocks until SIGTERM or SIGINT."""
    configure_logging(settings.log_level, settings.log_format)
    destinations = parse_destinations(settings.webhooks)
    check_store(settings.redis_url)
    connection = connect(settings.chores_redis_url or settings.redis_url)
    storage = Storage(settings.files_location)
    storage.check()
    models = open_models(
        settings.model,
        settings.logits_processor,
        settings.max_model_len,
        _LARGEST_WORKER_SECONDS,
        settings.engine,
        chat_templates=settings.chat_template,
        reply_formats=settings.reply_format,
    )
    gc.freeze()
    keeper = ModelKeeper(settings, models, _LARGEST_WORKER_SECONDS)
    asyncio.run(_serve(settings, keeper, storage, connection, destinations))


@dataclass(frozen=True, slots=True)
class _Runner(ChoreRunner):
    outboxes: Outboxes
    pools: Pools
    models: ModelKeeper

    async def run(self, offered: ChoreLease, running: RunningChores) -> None:
        self.arrange_models()
        await ChoreRunner.run(self, offered, running)

    def arrange_models(self) -> None:
        """The process has one lineup, and each thread has pools of its own."""
        lineup = self.models.lineup
        self.pools.arrange(lineup)
        self.outboxes.pools = list(lineup.pool_ids)


@asynccontextmanager
async def _open_runner(
    settings: ChoresSettings,
    models: ModelKeeper,
    storage: Storage,
    destinations: Mapping[str, Destination],
) -> AsyncIterator[_Runner]:
    async with Store(settings.redis_url) as store, open_session() as session:
        ledger, pools = Ledger(store), Pools(store, models.lineup.served)
        limits = Terms(max_queued=settings.max_queued_jobs, max_attempts=settings.max_attempts)
        feeder = Feeder(
            store, storage, pools, limits, settings.batch_window, is_strict=settings.strict_requests
        )
        duties = ledger_duties(ledger, storage, feeder)
        outboxes = Outboxes(store, [pool.id for pool in pools], destinations.keys())
        # A thread for each tenant, so that none waits for another's destination.
        webhooks = Webhooks(outboxes, destinations, session)
        duties[Chore.DELIVER] = Duty(webhooks.deliver, threads=len(destinations))
        yield _Runner(ledger.agenda, duties, outboxes, pools, models)


async def _serve(
    settings: ChoresSettings,
    models: ModelKeeper,
    storage: Storage,
    connection: Redis,
    destinations: Mapping[str, Destination],
) -> None:
    open_runner = partial(_open_runner, settings, models, storage, destinations)
    async with open_runner() as runner:
        with suppress(StoreUnavailable):
            await models.start(runner.pools.store, await read_roster(runner.pools.store))
        runner.arrange_models()
        await _look_at_workers(runner.pools)
        dispatcher = ChoreDispatcher(runner, connection, open_runner)
        seconds = POLL_SECONDS if destinations else _UNHOOKED_POLL_SECONDS
        working = asyncio.gather(
            _watch_outboxes(runner.outboxes, runner.agenda, dispatcher, seconds),
            _watch_workers(runner.pools),
            _follow_models(runner),
            dispatcher.run(),
        )
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, working.cancel)
        logger.info("chores are ready, with files in %s", storage.public_url)
        try:
            with suppress(asyncio.CancelledError):
                await working
        finally:
            await dispatcher.stop()


async def _follow_models(runner: _Runner) -> None:
    store, roster = runner.pools.store, Roster()

    async def follow() -> None:
        nonlocal roster
        roster = await read_roster(store, roster)
        await runner.models.follow(store, roster)
        runner.arrange_models()

    await keep_sweeping("the models", follow, lambda: FOLLOW_SECONDS)


async def _look_at_workers(pools: Pools) -> None:
    """So that a batch which starts while the largest worker restarts knows to expect it back."""
    with suppress(StoreUnavailable):
        for pool in pools:
            await pool.state()


async def _watch_workers(pools: Pools) -> None:
    while True:
        await asyncio.sleep(_WORKER_POLL_SECONDS)
        await _look_at_workers(pools)


async def _watch_outboxes(
    outboxes: Outboxes, agenda: Agenda, dispatcher: ChoreDispatcher, seconds: float
) -> None:
    while True:
        with suppress(StoreUnavailable):
            for tenant in await outboxes.watch():
                await agenda.add(Chore.DELIVER, tenant)
                dispatcher.wake()
        await asyncio.sleep(seconds)
