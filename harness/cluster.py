"""A real cluster on loopback, and the replication that a Sentinel group has too.

It notices no failure until it is told to, so a busy machine starts no promotion.
"""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from harness.redis_server import RedisServer
from harness.waiting import free_port, wait_for

PASSWORD = "hush-store"
NEVER_MS, SOON_MS = 60_000, 500
REPLICATED: dict[str, Any] = {
    "requirepass": PASSWORD,
    "masterauth": PASSWORD,
    "repl_diskless_sync_delay": 0,
    "repl_ping_replica_period": 1,
}


def is_primary(server: RedisServer) -> bool:
    return bool(server.client.info("replication")["role"] == "master")


def wait_for_replica(primary: RedisServer) -> None:
    """Returns once a replica has all that the primary has now."""
    wait_for(lambda: primary.client.info("replication").get("slave0"), "a replica to connect")
    # At offset 0 a replica seems to have caught up, a second before it is sent any write.
    if not primary.client.info("replication")["master_repl_offset"]:
        primary.client.execute_command("FUNCTION", "FLUSH")  # a write that needs no key
    offset = primary.client.info("replication")["master_repl_offset"]

    def has_caught_up() -> object:
        replica = primary.client.info("replication").get("slave0")
        return replica and replica["state"] == "online" and replica["offset"] >= max(offset, 1)

    wait_for(has_caught_up, "a replica")


class Node(RedisServer):
    id: str


class Cluster(ExitStack):
    """Three primaries with a third of the slots each. The URL names them all."""

    def __init__(self, folder: Path, server: Path | None = None) -> None:
        super().__init__()
        self._folder, self._server = folder, server
        self._nodes: list[Node] = []
        self.primaries = [self._add_node() for _ in range(3)]
        for number, node in enumerate(self.primaries):
            first, end = (REDIS_CLUSTER_HASH_SLOTS * n // 3 for n in (number, number + 1))
            tell(node, "ADDSLOTSRANGE", first, end - 1)
        hosts = ",".join(f"127.0.0.1:{node.port}" for node in self.primaries)
        self.url = f"redis+cluster://:{PASSWORD}@{hosts}"

    def wait_until_up(self) -> None:
        for node in self._nodes:
            wait_for(partial(_says, node, "INFO", "cluster_state:ok"), "the cluster")

    def first_owner(self, key: str) -> Node:
        """The primary that was given the slot of `key`."""
        ends = (REDIS_CLUSTER_HASH_SLOTS * number // 3 for number in (1, 2, 3))
        return next(n for n, end in zip(self.primaries, ends, strict=True) if slot_of(key) < end)

    def add_replica(self, primary: Node) -> Node:
        replica = self._add_node()
        wait_for(lambda: primary.id in tell(replica, "NODES"), "the nodes to meet")
        tell(replica, "REPLICATE", primary.id)
        wait_for_replica(primary)
        for node in self.primaries:
            wait_for(partial(_says, node, "NODES", f"slave {primary.id}"), "the news")
        return replica

    def replace(self, failed: Node, replica: Node) -> None:
        """Has the other nodes notice that a primary has failed, and elect its replica."""
        others = [node for node in self._nodes if node is not failed]
        for node in others:
            node.client.config_set("cluster-node-timeout", SOON_MS)
        wait_for(lambda: is_primary(replica), "the election")
        for node in others:
            node.client.config_set("cluster-node-timeout", NEVER_MS)
        self._nodes = others
        self.wait_until_up()

    def _add_node(self) -> Node:
        bus_port = free_port()
        node = Node(
            self._folder / f"node-{len(self._nodes)}",
            server=self._server,
            cluster_enabled="yes",
            cluster_port=bus_port,
            cluster_node_timeout=NEVER_MS,
            cluster_replica_validity_factor=0,
            **REPLICATED,
        )
        self.enter_context(node)
        node.id = tell(node, "MYID")
        tell(node, "SET-CONFIG-EPOCH", len(self._nodes) + 1)
        for other in self._nodes:
            tell(other, "MEET", "127.0.0.1", node.port, bus_port)
        self._nodes.append(node)
        return node


def tell(node: RedisServer, *words: object) -> Any:
    """The unparsed reply to a CLUSTER command."""
    return node.client.execute_command("CLUSTER", *words)


def _says(node: Node, command: str, text: str) -> bool:
    return text in tell(node, command)


def slot_of(key: str) -> int:
    return key_slot(key.encode())
