"""One pub/sub connection for any number of listeners on the channels of one pool."""

import asyncio
import logging
import math
from collections.abc import Sequence
from typing import Protocol

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoPermissionError, OutOfMemoryError

from tokenmill.broker.keys import pool_prefix
from tokenmill.broker.store import Store, StoreUnavailable

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
_RECONNECT_SECONDS = 0.2
_PING_SECONDS = 5.0
_FOLLOW_SECONDS = 1.0


class Listener(Protocol):
    """Its methods must not block."""

    def on_message(self, message: bytes) -> None: ...

    def on_subscribed(self) -> None:
        """Called after every reconnection too. Messages before it may have been missed.

        While the store refuses the subscription, it is called at every tick instead.
        """

    def on_tick(self) -> None:
        """Called every TICK_SECONDS, which spares each listener a timer for each message."""


class Subscriber:
    """Delivers while `run` runs. It never hides a reconnection, as redis-py's PubSub does."""

    def __init__(self, store: Store, pool: str) -> None:
        self._store = store
        self._pool = pool
        self._listeners: dict[bytes, set[Listener]] = {}
        self._changed: set[bytes] = set()
        self._has_changes = asyncio.Event()
        self._has_heard = False
        self._subscribed: set[bytes] = set()
        self._unconfirmed: set[bytes] = set()
        self._refusal: Exception | None = None
        self._has_warned = False

    def add(self, channel: str, listener: Listener) -> None:
        self._listeners.setdefault(channel.encode(), set()).add(listener)
        # Subscribing twice is harmless, and brings the new listener its confirmation.
        self._note_change(channel.encode())

    def remove(self, channel: str, listener: Listener) -> None:
        listeners = self._listeners[channel.encode()]
        listeners.remove(listener)
        if not listeners:
            del self._listeners[channel.encode()]
            # With the next change or tick, which spares the store a call.
            self._unconfirmed.discard(channel.encode())
            self._changed.add(channel.encode())

    async def run(self) -> None:
        await asyncio.gather(self._tick(), self._stay_connected())

    async def _stay_connected(self) -> None:
        while True:
            try:
                await self._serve(await self._store.connect(pool_prefix(self._pool)))
            except Exception as error:  # whatever broke the connection, a new one is the cure
                logger.debug("subscribing again after %r", error)
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _note_change(self, channel: bytes) -> None:
        if channel in self._listeners:
            self._unconfirmed.add(channel)
        else:
            self._unconfirmed.discard(channel)
        self._changed.add(channel)
        self._has_changes.set()

    async def _serve(self, connection: AbstractConnection) -> None:
        self._changed, self._unconfirmed = set(self._listeners), set(self._listeners)
        self._subscribed = set()
        self._has_changes.set()
        duties = (self._send_changes, self._probe, self._follow_primary, self._receive)
        tasks = [asyncio.create_task(duty(connection)) for duty in duties]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await connection.disconnect(nowait=True)

    async def _send_changes(self, connection: AbstractConnection) -> None:
        while await self._has_changes.wait():
            self._has_changes.clear()
            changed, self._changed = self._changed, set()
            wanted = changed & self._listeners.keys()
            changes = ([b"SSUBSCRIBE", *wanted], [b"SUNSUBSCRIBE", *changed - wanted])
            await self._send(connection, *(words for words in changes if words[1:]))

    async def _probe(self, connection: AbstractConnection) -> None:
        """A host that vanishes closes no connection, and would look like a quiet one."""
        while True:
            self._has_heard = False
            await self._send(connection, ["PING"])
            await asyncio.sleep(_PING_SECONDS)
            if not self._has_heard:
                raise StoreUnavailable("no reply to a ping")

    async def _follow_primary(self, connection: AbstractConnection) -> None:
        """A primary that has been replaced may keep its connections open, and answer pings."""
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            if await self._store.has_moved(pool_prefix(self._pool), connection):
                raise StoreUnavailable("the pool is on another server now")

    @staticmethod
    async def _send(connection: AbstractConnection, *commands: Sequence[str | bytes]) -> None:
        if not connection.is_connected:  # sending would reconnect it, without its subscriptions
            raise StoreUnavailable("the connection is closed")
        await connection.send_packed_command(connection.pack_commands(commands))

    async def _receive(self, connection: AbstractConnection) -> None:
        while True:
            try:
                reply = await connection.read_response(timeout=math.inf)
            except (OutOfMemoryError, NoPermissionError) as error:
                # The connection keeps its other channels, which a new one would be refused.
                self._has_heard, self._refusal = True, error
                continue
            self._has_heard = True
            if reply[0] == b"smessage":
                for listener in self._listeners.get(reply[1], ()):
                    listener.on_message(reply[2])
            elif reply[0] == b"ssubscribe":
                self._subscribed.add(reply[1])
                self._unconfirmed.discard(reply[1])
                for listener in self._listeners.get(reply[1], ()):
                    listener.on_subscribed()
            elif reply[0] == b"sunsubscribe":
                self._subscribed.discard(reply[1])
                if reply[1] in self._listeners:  # a cluster drops the channels of a slot that moves
                    self._note_change(reply[1])

    def _poll_refused(self) -> None:
        """Has the listeners of refused channels catch up by themselves, and asks again."""
        refusal, self._refusal = self._refusal, None
        if refusal is None:
            self._has_warned &= bool(self._unconfirmed)
            return
        if not self._has_warned:
            message = "Redis at %s refuses subscriptions, so new streams poll it: %s"
            logger.warning(message, self._store.public_url, refusal)
            self._has_warned = True
        # A refusal does not name its channels.
        refused, self._unconfirmed = self._unconfirmed, set()
        for channel in refused - self._subscribed:
            self._note_change(channel)
        for channel in refused:
            for listener in self._listeners.get(channel, ()):
                listener.on_subscribed()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._poll_refused()
            if self._changed:
                self._has_changes.set()
            for listeners in self._listeners.values():
                for listener in listeners:
                    listener.on_tick()
