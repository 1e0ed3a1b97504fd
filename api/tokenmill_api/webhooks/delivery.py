"""Delivers a tenant's events, at least once each. One chore a tenant keeps them apart."""

import asyncio
import logging
import time
from collections.abc import Mapping

import aiohttp

from tokenmill import __version__
from tokenmill_api.ledger.agenda import ChoreLease
from tokenmill_api.webhooks.destinations import Destination
from tokenmill_api.webhooks.outboxes import Notice, Outboxes

logger = logging.getLogger(__name__)

_TIMEOUT = aiohttp.ClientTimeout(total=10)


def open_session() -> aiohttp.ClientSession:
    # With a limit on connections, a slow destination would hold up the others.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"user-agent": f"tokenmill/{__version__}"},
        timeout=_TIMEOUT,
    )


class Webhooks:
    def __init__(
        self,
        outboxes: Outboxes,
        destinations: Mapping[str, Destination],
        session: aiohttp.ClientSession,
    ) -> None:
        self._outboxes = outboxes
        self._destinations = destinations
        self._session = session

    async def deliver(self, turn: ChoreLease) -> float | None:
        tenant = turn.subject
        if tenant not in self._destinations:
            return None
        notices = await self._outboxes.take(tenant)
        outcomes = await asyncio.gather(*(self._attempt(tenant, notice) for notice in notices))
        if causes := [cause for cause in outcomes if cause]:
            message = "the webhook of %s failed for %d of %d events: %s"
            logger.warning(message, tenant, len(causes), len(notices), causes[0])
        return 0 if len(causes) < len(notices) else None

    async def _attempt(self, tenant: str, notice: Notice) -> str | None:
        """Returns why it failed."""
        cause = await self._post(self._destinations[tenant], notice)
        if cause and notice.is_last_attempt:
            logger.error("gave up on an event of %s: %s", tenant, notice.body().decode())
        if not cause or notice.is_last_attempt:
            await self._outboxes.remove(notice)
        return cause

    async def _post(self, destination: Destination, notice: Notice) -> str | None:
        body = notice.body()
        headers = destination.headers(notice.id, int(time.time()), body)
        try:
            async with self._session.post(
                destination.url, data=body, headers=headers, allow_redirects=False
            ) as response:
                return None if 200 <= response.status < 300 else f"status {response.status}"
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return type(error).__name__  # its text may quote the URL, which may hold a token
