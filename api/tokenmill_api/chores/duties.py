"""What each chore does, and how many of it one process runs at once."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

from tokenmill_api.batches.assembly import assemble
from tokenmill_api.batches.feeding import Feeder
from tokenmill_api.batches.lines import Fault
from tokenmill_api.batches.validation import fail, validate
from tokenmill_api.chores.runner import Duty
from tokenmill_api.files.storage import Storage
from tokenmill_api.ledger.agenda import Chore, ChoreLease
from tokenmill_api.ledger.ledger import Ledger

logger = logging.getLogger(__name__)

_SCRATCH_LOST = Fault("storage_lost", "The batch's working files are no longer in storage.")


def ledger_duties(ledger: Ledger, storage: Storage, feeder: Feeder) -> dict[Chore, Duty]:
    async def expire(turn: ChoreLease) -> None:
        await ledger.remove(turn.subject)

    async def discard(turn: ChoreLease) -> None:
        await storage.run(storage.remove, turn.subject)

    async def on_scratch(
        stage: Callable[[ChoreLease], Awaitable[float | None]], turn: ChoreLease
    ) -> float | None:
        """Trying again would not bring a lost file back."""
        try:
            return await stage(turn)
        except FileNotFoundError as error:
            progress = await ledger.progress(turn.subject)
            await fail(ledger, turn, progress.batch, [_SCRATCH_LOST])
            logger.error("%s failed, since its storage has lost %s", turn.subject, error)
            await feeder.abandon(progress)
            return None

    return {
        Chore.VALIDATE: Duty(partial(validate, ledger, storage), threads=2),
        Chore.FEED: Duty(partial(on_scratch, feeder.feed), threads=3),
        Chore.ASSEMBLE: Duty(partial(on_scratch, partial(assemble, ledger, storage)), threads=2),
        Chore.EXPIRE: Duty(expire, threads=1),
        Chore.DISCARD: Duty(discard, threads=1),
    }
