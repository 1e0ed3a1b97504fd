"""The servers that take a store's writes, one by one."""

import itertools
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from redis.asyncio import RedisCluster
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from tokenmill.broker.keys import pool_prefix

# A server refuses a script for the writes that its flags allow, before it sees that it has none.
_MAY_WRITE = "#!lua flags=allow-oom\nreturn 1"


class Memory(NamedTuple):
    used_bytes: int
    """What counts against the limit, which the buffers for replicas and for the disk do not."""
    limit_bytes: int
    """0 for none."""


@dataclass(frozen=True, slots=True)
class Primary:
    node: str | None
    """Its `host:port` in a cluster."""
    key: str
    """A key that it holds, and that no pool uses."""
    command: Callable[..., Awaitable[Any]]
    """`Store.command`, on this server."""
    connect: Callable[[str], Awaitable[AbstractConnection]]
    """`Store.connect`."""

    async def check_writable(self) -> None:
        await self.command("EVAL", _MAY_WRITE, 1, self.key)

    async def memory(self) -> Memory:
        info = await self.command("INFO", "memory")
        used_bytes = info["used_memory"] - info.get("mem_not_counted_for_evict", 0)
        return Memory(used_bytes, info.get("maxmemory", 0))


def probe_key(number: int) -> str:
    return pool_prefix(f"probe-{number}")


def probe_keys(cluster: RedisCluster) -> list[tuple[ClusterNode, str]]:
    """Each node that has a slot, with a key in one of its slots."""
    owners = {slot: nodes[0] for slot, nodes in cluster.nodes_manager.slots_cache.items()}
    num_nodes = len({node.name for node in owners.values()})
    keys = map(probe_key, itertools.count())
    found: dict[str, tuple[ClusterNode, str]] = {}
    while len(found) < num_nodes:
        key = next(keys)
        if node := owners.get(cluster.keyslot(key)):
            found.setdefault(node.name, (node, key))
    return [found[name] for name in sorted(found)]


async def read_run_id(connection: AbstractConnection) -> str | None:
    """What tells the server from another behind the same address. None if it will not say."""
    await connection.send_command("INFO", "server")
    try:
        match = re.search(rb"\brun_id:(\S+)", await connection.read_response())
    except ResponseError:
        return None
    return match[1].decode() if match else None
