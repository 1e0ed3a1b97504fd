"""The loop of a front end's sweeps, which outlasts outages and errors."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from tokenmill.broker.store import StoreUnavailable

logger = logging.getLogger(__name__)


async def keep_sweeping(
    subject: str, sweep: Callable[[], Awaitable[None]], pause_seconds: Callable[[], float]
) -> None:
    """Runs until it is cancelled."""
    while True:
        try:
            with suppress(StoreUnavailable):
                await sweep()
        except Exception:
            logger.exception("the sweep of %s failed", subject)
        await asyncio.sleep(pause_seconds())
