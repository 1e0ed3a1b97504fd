"""The connection to Redis: scripts, commands, and one exception for every way of being away."""

import asyncio
import hashlib
import logging
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Self

from redis import exceptions
from redis.asyncio import RedisCluster
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.sentinel import SentinelConnectionPool

from tokenmill.broker.address import MAX_CONNECTIONS, create_client, public_url
from tokenmill.broker.keys import pool_prefix
from tokenmill.compat import OLD_SCRIPTS
from tokenmill.errors import StartupError

logger = logging.getLogger(__name__)

_BROKER = "tokenmill.broker"
_OLDEST_VERSION = 7
_SETTLING_SECONDS = 3.0
_TURN_SECONDS = 20
_REPLY_SECONDS = 5
_SLOT_MAP_SECONDS = 1
_AWAY = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    exceptions.AskError,
    exceptions.TryAgainError,
    OSError,
)
_AWAY_REPLIES = ("MISCONF", "BUSY", "NOREPLICAS", "MASTERDOWN", "UNBLOCKED")
# redis-py names a sentinel that it cannot use by listing every option of its client.
_CLIENT_REPR = re.compile(r"<redis\..*?host=([^,]+),port=(\d+).*?\)>\)>\)>")


class StoreUnavailable(Exception):
    """The store did not answer. The command may or may not have run."""


class StoreFull(Exception):
    """The store is at its memory limit, and the command did not run."""


@dataclass(frozen=True, slots=True)
class Script:
    source: str
    digest: str


@cache
def load_script(name: str, package: str = _BROKER) -> Script:
    """A file of the package's lua/, with each `-- include <name>` line replaced by that file.

    A script that its package lacks is taken from the broker's own folder.
    """
    package = OLD_SCRIPTS.get(name, package) if package == _BROKER else package
    path = files(package) / "lua" / f"{name}.lua"
    if package != _BROKER and not path.is_file():
        return load_script(name)
    source = "\n".join(
        load_script(line.split()[-1], package).source if line.startswith("-- include ") else line
        for line in path.read_text().splitlines()
    )
    return Script(source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest())


class Store:
    """Belongs to one event loop."""

    def __init__(self, url: str) -> None:
        self.public_url = public_url(url)
        self._client = create_client(url)
        # Sentinel and cluster pools raise at their limit instead of waiting.
        self._turns = asyncio.Semaphore(MAX_CONNECTIONS)
        self._in_flight = self._recent_peak = self._num_connections = 0
        self._may_send = asyncio.Event()
        self._may_send.set()
        self._last_failure = -math.inf
        self._away = False
        self._has_answered = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(*_AWAY):
            await self._client.aclose()
            if pool := self._sentinel_pool():
                for sentinel in pool.sentinel_manager.sentinels:
                    await sentinel.aclose()

    @property
    def settled(self) -> bool:
        """False just after an outage, when a silent worker may only be reconnecting."""
        return not self._away and time.monotonic() - self._last_failure > _SETTLING_SECONDS

    async def command(self, *words: Any, **options: Any) -> Any:
        with self._watch():
            try:
                async with asyncio.timeout(_TURN_SECONDS) as limit, self._turns:
                    limit.reschedule(asyncio.get_running_loop().time() + _REPLY_SECONDS)
                    return await self._execute(*words, **options)
            except TimeoutError:
                await self._read_slot_map()
                raise

    async def _execute(self, *words: Any, **options: Any) -> Any:
        await self._may_send.wait()
        self._in_flight += 1
        self._recent_peak = max(self._recent_peak, self._in_flight)
        try:
            return await self._client.execute_command(*words, **options)
        finally:
            self._in_flight -= 1

    async def close_spare_connections(self) -> None:
        """Closes the idle ones, if fewer were needed since the last call than before it.

        redis-py picks them first and closes them later, by when a command may have taken one. So
        this is done only while no command is under way, and new ones wait for it.
        """
        needed, self._recent_peak = self._recent_peak, self._in_flight
        has_spares = needed < self._num_connections
        if has_spares and self._in_flight:
            return
        self._num_connections = needed
        if has_spares:
            self._may_send.clear()
            try:
                await self._close_idle_connections()
            finally:
                self._may_send.set()

    async def _close_idle_connections(self) -> None:
        with suppress(*_AWAY):
            if isinstance(self._client, RedisCluster):
                for node in self._client.get_nodes():
                    await node.disconnect_free_connections()
            else:
                await self._client.connection_pool.disconnect(inuse_connections=False)

    async def run(self, name: str | Script, pool: str, *arguments: Any) -> Any:
        """Runs a script on the keys of one pool. The broker's own scripts go by their names."""
        # While a slot moves, each of two nodes has a part of the pool. Given one missing key the
        # new node would run the script on its part. Given two, both nodes refuse until it is whole.
        prefix = pool_prefix(pool)
        return await self._evaluate(name, 2, prefix, f"{prefix}absent", *arguments)

    async def run_on(self, name: str, key: str, *arguments: Any) -> Any:
        return await self._evaluate(name, 1, key, *arguments)

    async def _evaluate(self, name: str | Script, *words: Any) -> Any:
        script = load_script(name) if isinstance(name, str) else name
        try:
            return await self.command("EVALSHA", script.digest, *words)
        except exceptions.NoScriptError:
            return await self.command("EVAL", script.source, *words)

    async def connect(self, key: str) -> AbstractConnection:
        """A connection of the caller's own to the server that holds `key`."""
        with self._watch():
            async with asyncio.timeout(_REPLY_SECONDS):
                connection: AbstractConnection = await self._make_connection(key)
                await connection.connect()
        return connection

    async def _make_connection(self, key: str) -> Any:
        if not isinstance(self._client, RedisCluster):
            return self._client.connection_pool.make_connection()
        await self._client.initialize()
        node: Any = self._client.get_node_from_key(key)
        return node.connection_class(**node.connection_kwargs)

    async def has_moved(self, key: str, connection: Any) -> bool:
        """Whether another server than that of `connection` is now known to hold `key`.

        Asking the sentinels also turns this store's commands away from a former primary, which
        goes on taking writes that will be lost until a sentinel tells it to stop.
        """
        with suppress(*_AWAY):
            if isinstance(self._client, RedisCluster):
                node: Any = self._client.get_node_from_key(key)
                return (node.host, node.port) != (connection.host, connection.port)
            if pool := self._sentinel_pool():
                return bool(await pool.get_master_address() != (connection.host, connection.port))
        return False

    def _sentinel_pool(self) -> SentinelConnectionPool | None:
        pool = getattr(self._client, "connection_pool", None)
        return pool if isinstance(pool, SentinelConnectionPool) else None

    async def _read_slot_map(self) -> None:
        """redis-py does so after its own errors. It never hears that a node has gone silent."""
        if isinstance(self._client, RedisCluster):
            with suppress(*_AWAY):
                async with asyncio.timeout(_SLOT_MAP_SECONDS):
                    await self._client.nodes_manager.initialize()

    async def check(self) -> None:
        """Refuses a store that cannot be used, and warns of one that may lose accepted work."""
        try:
            info = await self.command("INFO")
        except (StoreUnavailable, exceptions.RedisError) as error:
            raise StartupError(f"cannot reach Redis at {self.public_url}: {error}") from error
        version = str(info["redis_version"])
        if int(version.partition(".")[0]) < _OLDEST_VERSION:
            raise StartupError(
                f"Redis at {self.public_url} is {version}; tokenmill needs 7 or later"
            )
        if info.get("cluster_enabled") and not isinstance(self._client, RedisCluster):
            raise StartupError(f"Redis at {self.public_url} is a cluster: use redis+cluster://")
        if info.get("redis_mode", info.get("server_mode")) == "sentinel":
            raise StartupError(f"Redis at {self.public_url} is a sentinel: use redis+sentinel://")
        for warning in await self.unsafe_settings():
            logger.warning("Redis at %s %s", self.public_url, warning)

    async def unsafe_settings(self) -> list[str]:
        """The ways in which the store, as it is set up, can lose accepted work."""
        if not isinstance(self._client, RedisCluster):
            return await self._unsafe_settings_of()
        with self._watch():
            await self._client.initialize()
        nodes = self._client.get_primaries()
        found = [await self._unsafe_settings_of(target_nodes=node) for node in nodes]
        return sorted(set().union(*found))

    async def _unsafe_settings_of(self, **target: Any) -> list[str]:
        info = await self.command("INFO", **target)
        found = []
        if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            found.append(f"may evict jobs (maxmemory-policy {policy}): set it to noeviction")
        if not info.get("aof_enabled"):
            found.append("has no persistence for recent jobs: set appendonly yes")
            return found
        with suppress(exceptions.ResponseError):  # hosted stores often hide CONFIG
            config = await self.command("CONFIG GET", "appendfsync", **target)
            if (fsync := config.get("appendfsync", "always")) != "always":
                found.append(f"may lose its last writes (appendfsync {fsync}): set it to always")
        return found

    @contextmanager
    def _watch(self) -> Iterator[None]:
        try:
            yield
        except exceptions.OutOfMemoryError as error:
            raise StoreFull(str(error)) from error
        except (*_AWAY, exceptions.ResponseError) as error:
            if not isinstance(error, _AWAY) and not str(error).startswith(_AWAY_REPLIES):
                raise
            cause = _CLIENT_REPR.sub(r"\1:\2", str(error)) or "no reply in time"
            if self._has_answered and not self._away:
                logger.warning("Redis at %s is away: %s", self.public_url, cause)
            self._away, self._last_failure = True, time.monotonic()
            raise StoreUnavailable(cause) from error
        if self._away:
            logger.info("Redis at %s is back", self.public_url)
            self._last_failure = time.monotonic()
        self._away, self._has_answered = False, True


def check_store(url: str) -> None:
    """`Store.check`, for a process that has no event loop yet."""

    async def check() -> None:
        async with Store(url) as store:
            await store.check()

    asyncio.run(check())
