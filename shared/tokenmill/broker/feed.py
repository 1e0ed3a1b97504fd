"""Follows a job live. The log is the truth and pub/sub is the fast path."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Self

from tokenmill.broker.fleet import read_status
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.log import LogReader, is_ending
from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill.broker.subscriber import TICK_SECONDS, Subscriber
from tokenmill.events import Ended, Event
from tokenmill.jobs import Status

# A reader that falls further behind than this keeps nothing, and catches up from the log.
_MAX_BUFFERED_BYTES = 64 * 1024
# A lost message may have been the last, so silence is checked against the log: soon, then seldom.
_SECOND_TICKS = round(1 / TICK_SECONDS)
_FIRST_CHECK_TICKS, _LATER_CHECK_TICKS = _SECOND_TICKS, 5 * _SECOND_TICKS
# A job that no stream listens to is silent for a second between its writes.
_FIRST_UNHEARD_CHECK_TICKS = 2 * _SECOND_TICKS
_LONGEST_OUTAGE_SECONDS = 600
_STORE_AWAY = Ended(Status.FAILED, "store_unavailable", "The store has been away for ten minutes.")


class Feed:
    """A context manager, and an async iterator over runs of a job's events from the first on.

    It stops after `Ended`. While nothing happens, the store's absence included, it yields an empty
    run at least once a second, so that its reader can keep time.
    """

    def __init__(
        self,
        store: Store,
        subscriber: Subscriber,
        pool: str,
        job_id: str,
        *,
        is_stream: bool = True,
    ) -> None:
        """Only for a stream does the worker write each token as it comes."""
        self._subscriber = subscriber
        self._listen = partial(store.run, "listen", pool, job_id)
        self._is_stream = is_stream
        self._first_check_ticks = _FIRST_CHECK_TICKS if is_stream else _FIRST_UNHEARD_CHECK_TICKS
        self._channel = pool_key(pool, Kind.LOG, job_id)
        self._log = LogReader(store, pool, job_id)
        self._messages: list[bytes] = []
        self._buffered_bytes = 0
        self._is_behind = False
        self._quiet_ticks = 0
        self._away_since: float | None = None
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        self._subscriber.add(self._channel, self)
        return self

    def __exit__(self, *_: object) -> None:
        self._subscriber.remove(self._channel, self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        if self._log.has_ended:
            raise StopAsyncIteration
        if not self._messages and not self._is_behind:
            await self._wait()
        events = self._take_messages()
        if self._is_behind and not events:
            return await self._catch_up()
        return events

    def on_message(self, message: bytes) -> None:
        self._quiet_ticks = 0
        self._buffered_bytes += len(message)
        if self._buffered_bytes > _MAX_BUFFERED_BYTES:
            self._is_behind = True
        else:
            self._messages.append(message)
        self._wake()

    def on_subscribed(self) -> None:
        self._is_behind = True
        self._wake()

    def on_tick(self) -> None:
        self._quiet_ticks += 1
        if self._quiet_ticks % _LATER_CHECK_TICKS == self._first_check_ticks:
            self._is_behind = True
        if 1 < self._quiet_ticks < _SECOND_TICKS or self._quiet_ticks % _SECOND_TICKS == 0:
            self._wake()

    def _take_messages(self) -> list[Event]:
        messages, self._messages, self._buffered_bytes = self._messages, [], 0
        events: list[Event] = []
        for message in messages:
            last, _, entry = message.partition(b" ")
            new = self._log.accept_entries([entry], int(last))
            self._is_behind |= new is None
            events += new or ()
        return events

    async def _catch_up(self) -> list[Event]:
        self._is_behind = False
        try:
            events = await self._log.read_page()
        except StoreUnavailable:
            self._is_behind = True
            self._away_since = self._away_since or time.monotonic()
            if time.monotonic() - self._away_since > _LONGEST_OUTAGE_SECONDS:
                return [self._log.end(_STORE_AWAY)]
            await self._wait()
            return []
        self._away_since = None
        self._is_behind |= self._log.has_more
        if self._is_stream and self._log.is_unheard:
            with suppress(StoreUnavailable):  # the next silence brings it here again
                await self._listen()
        return events

    async def _wait(self) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


class EndWatch:
    """Waits for a job's end without reading its log."""

    def __init__(self, store: Store, subscriber: Subscriber, pool: str, job_id: str) -> None:
        self._subscriber = subscriber
        self._channel = pool_key(pool, Kind.LOG, job_id)
        self._read_status = partial(read_status, store, pool, job_id)
        self._has_news = asyncio.Event()
        self._has_ended = False
        self._quiet_ticks = 0

    async def wait(self) -> None:
        """Also returns for a job that is gone. Waits out an outage."""
        self._subscriber.add(self._channel, self)
        try:
            while await self._has_news.wait() and not self._has_ended:
                self._has_news.clear()
                with suppress(StoreUnavailable):
                    if (status := await self._read_status()) is None or status.is_final:
                        return
        finally:
            self._subscriber.remove(self._channel, self)

    def on_message(self, message: bytes) -> None:
        self._quiet_ticks = 0
        if is_ending(message[:64].partition(b" ")[2]):
            self._has_ended = True
            self._has_news.set()

    def on_subscribed(self) -> None:
        self._has_news.set()

    def on_tick(self) -> None:
        self._quiet_ticks += 1
        if self._quiet_ticks % _LATER_CHECK_TICKS == _FIRST_UNHEARD_CHECK_TICKS:
            self._has_news.set()
