"""The connection to Redis: scripts, commands, and one exception for every way of being away."""

import asyncio
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

from redis import exceptions
from redis.asyncio import RedisCluster
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.sentinel import SentinelConnectionPool

from tokenmill.broker.address import MAX_CONNECTIONS, create_client, public_url
from tokenmill.broker.errors import AWAY, is_from_former_primary, is_outage
from tokenmill.broker.errors import StoreFull as StoreFull
from tokenmill.broker.errors import StoreUnavailable as StoreUnavailable
from tokenmill.broker.keys import pool_prefix
from tokenmill.broker.outages import Outages
from tokenmill.broker.primaries import Primary, probe_key, probe_keys, read_run_id
from tokenmill.broker.requirements import check_primary, unsafe_settings_of
from tokenmill.broker.scripts import Script as Script
from tokenmill.broker.scripts import load_script as load_script
from tokenmill.errors import StartupError

logger = logging.getLogger(__name__)

_TURN_SECONDS = 20
_REPLY_SECONDS = 5
_SLOT_MAP_SECONDS = 1
_STRAGGLER_SECONDS = 0.1
_POOL_ID = re.compile("[0-9a-f]{8}")
# redis-py names a sentinel that it cannot use by listing every option of its client.
_CLIENT_REPR = re.compile(r"<redis\..*?host=([^,]+),port=(\d+).*?\)>\)>\)>")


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
        self._outages = {"": Outages(self.public_url)}
        self._run_ids: WeakKeyDictionary[AbstractConnection, str | None] = WeakKeyDictionary()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with suppress(*AWAY):
            await self._client.aclose()
            if pool := self._sentinel_pool():
                for sentinel in pool.sentinel_manager.sentinels:
                    await sentinel.aclose()

    @property
    def settled(self) -> bool:
        """False just after an outage, when a silent worker may only be reconnecting."""
        return self._outages[""].is_settled

    def is_settled(self, pool: str) -> bool:
        """The same for one pool, which on a cluster does not depend on the others' servers."""
        return self._outages_of(pool).is_settled

    def _outages_of(self, pool: str) -> Outages:
        pool = pool if isinstance(self._client, RedisCluster) and _POOL_ID.fullmatch(pool) else ""
        if pool not in self._outages:
            self._outages[pool] = Outages(f"{self.public_url} (pool {pool})")
        return self._outages[pool]

    async def command(self, *words: Any, pool: str = "", **options: Any) -> Any:
        with self._watch(pool):
            try:
                async with asyncio.timeout(_TURN_SECONDS) as limit, self._turns:
                    limit.reschedule(asyncio.get_running_loop().time() + _REPLY_SECONDS)
                    return await self._execute(*words, **options)
            except TimeoutError:
                await self._read_slot_map()
                raise
            except exceptions.ResponseError as error:
                if is_from_former_primary(error):
                    await self._reconnect()
                raise

    async def read_hash(self, key: str) -> dict[str, bytes]:
        return {name.decode(): it for name, it in (await self.command("HGETALL", key)).items()}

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
            await self._close_idle_connections()

    async def _close_idle_connections(self) -> None:
        if not self._may_send.is_set():  # another task is closing them
            return
        self._may_send.clear()
        try:
            with suppress(*AWAY):
                if isinstance(self._client, RedisCluster):
                    for node in self._client.get_nodes():
                        await node.disconnect_free_connections()
                else:
                    await self._client.connection_pool.disconnect(inuse_connections=False)
        finally:
            self._may_send.set()

    async def _reconnect(self) -> None:
        """The address may lead elsewhere now, and a former primary keeps its connections open."""
        if not isinstance(self._client, RedisCluster):  # whose nodes redirect their clients
            await self._client.connection_pool.update_active_connections_for_reconnect()
            await self._close_idle_connections()

    async def run(self, name: str | Script, pool: str, *arguments: Any) -> Any:
        """Runs a script on the keys of one pool. The broker's own scripts go by their names."""
        # While a slot moves, each of two nodes has a part of the pool. Given one missing key the
        # new node would run the script on its part. Given two, both nodes refuse until it is whole.
        prefix = pool_prefix(pool)
        return await self._evaluate(name, 2, prefix, f"{prefix}absent", *arguments, pool=pool)

    async def run_on(self, name: str, key: str, *arguments: Any) -> Any:
        return await self._evaluate(name, 1, key, *arguments)

    async def _evaluate(self, name: str | Script, *words: Any, pool: str = "") -> Any:
        script = load_script(name) if isinstance(name, str) else name
        try:
            return await self.command("EVALSHA", script.digest, *words, pool=pool)
        except exceptions.NoScriptError:
            return await self.command("EVAL", script.source, *words, pool=pool)

    async def connect(self, key: str) -> AbstractConnection:
        """A connection of the caller's own to the server that holds `key`."""
        with self._watch():
            async with asyncio.timeout(_REPLY_SECONDS):
                connection: AbstractConnection = await self._make_connection(key)
                await connection.connect()
                self._run_ids[connection] = await read_run_id(connection)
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
        with suppress(*AWAY, exceptions.ResponseError):
            if isinstance(self._client, RedisCluster):
                node: Any = self._client.get_node_from_key(key)
                return (node.host, node.port) != (connection.host, connection.port)
            if pool := self._sentinel_pool():
                return bool(await pool.get_master_address() != (connection.host, connection.port))
            async with asyncio.timeout(_REPLY_SECONDS), self._turns:
                run_id = (await self._execute("INFO", "server")).get("run_id")
            # redis-py makes a number of an id that happens to look like one.
            if isinstance(run_id, str) and run_id != self._run_ids.get(connection, run_id):
                await self._reconnect()  # either side may be the one that was left behind
                return True
        return False

    async def servers_of(self, keys: Iterable[str]) -> list[str]:
        """A name for the server that holds each key."""
        if not isinstance(self._client, RedisCluster):
            return ["" for _ in keys]
        with self._watch():
            await self._client.initialize()
            nodes: list[Any] = [self._client.get_node_from_key(key) for key in keys]
        return [node.name for node in nodes]

    def _sentinel_pool(self) -> SentinelConnectionPool | None:
        pool = getattr(self._client, "connection_pool", None)
        return pool if isinstance(pool, SentinelConnectionPool) else None

    async def _read_slot_map(self) -> None:
        """redis-py does so after its own errors. It never hears that a node has gone silent."""
        if isinstance(self._client, RedisCluster):
            with suppress(*AWAY):
                async with asyncio.timeout(_SLOT_MAP_SECONDS):
                    await self._client.nodes_manager.initialize()

    async def primaries(self) -> list[Primary]:
        """Each primary of a cluster, or the only one."""
        if not isinstance(self._client, RedisCluster):
            return [Primary(None, probe_key(0), self.command, self.connect)]
        with self._watch():
            async with asyncio.timeout(_REPLY_SECONDS):
                await self._client.initialize()
        return [
            Primary(node.name, key, partial(self.command, target_nodes=node), self.connect)
            for node, key in probe_keys(self._client)
        ]

    async def check_writable(self) -> None:
        """Raises StoreUnavailable unless a primary takes writes. A full one counts.

        One is enough, since a cluster that has lost a node may still serve the other nodes' pools.
        """
        failure = StoreUnavailable("the cluster has no primary")
        probes = [asyncio.create_task(each.check_writable()) for each in await self.primaries()]
        try:
            for probe in asyncio.as_completed(probes):
                try:
                    await probe
                except StoreUnavailable as error:
                    failure = error
                else:  # cancelling a command would close its connection
                    await asyncio.wait(probes, timeout=_STRAGGLER_SECONDS)
                    return
        finally:
            for probe in probes:
                probe.cancel()
            await asyncio.gather(*probes, return_exceptions=True)
        raise failure

    async def check(self) -> None:
        """Refuses a store that cannot be used, and warns of one that may lose accepted work."""
        try:
            await self.check_requirements()
            warnings = await self.unsafe_settings()
        except (StoreUnavailable, exceptions.RedisError) as error:
            raise StartupError(f"cannot reach Redis at {self.public_url}: {error}") from error
        for warning in warnings:
            logger.warning("Redis at %s %s", self.public_url, warning)

    async def check_requirements(self) -> None:
        """Raises StartupError for the first primary that lacks something."""
        for primary in await self.primaries():
            await check_primary(primary, self.public_url)

    async def unsafe_settings(self) -> list[str]:
        """The ways in which the store, as it is set up, can lose accepted work."""
        found = [await unsafe_settings_of(primary) for primary in await self.primaries()]
        return sorted(set().union(*found))

    @contextmanager
    def _watch(self, pool: str = "") -> Iterator[None]:
        try:
            yield
        except exceptions.OutOfMemoryError as error:
            raise StoreFull(str(error)) from error
        except (*AWAY, exceptions.ResponseError) as error:
            if not is_outage(error):
                raise
            cause = _CLIENT_REPR.sub(r"\1:\2", str(error)) or "no reply in time"
            self._outages_of(pool).on_failure(cause)
            raise StoreUnavailable(cause) from error
        self._outages_of(pool).on_answer()


def check_store(url: str) -> None:
    """`Store.check`, for a process that has no event loop yet."""

    async def check() -> None:
        async with Store(url) as store:
            await store.check()

    asyncio.run(check())
