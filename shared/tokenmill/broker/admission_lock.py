"""Lets one submission at a time use up the last of a tenant's limit, which spans pools."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from tokenmill.broker.keys import admission_key
from tokenmill.broker.store import Store, StoreUnavailable

# A front end that dies with the lock holds its tenant up for this long.
_LOCK_MS = 2000
_RETRY_SECONDS = 0.005


@asynccontextmanager
async def admission_lock(store: Store, tenant: str) -> AsyncIterator[None]:
    key, holder = admission_key(tenant), secrets.token_hex(8)
    while not await store.command("SET", key, holder, "NX", "PX", _LOCK_MS):  # noqa: ASYNC110
        await asyncio.sleep(_RETRY_SECONDS)
    try:
        yield
    finally:
        with suppress(StoreUnavailable):
            await store.run_on("forget_key", key, holder)
