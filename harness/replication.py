"""Real Sentinel groups and clusters on loopback.

They notice no failure until a test tells them to, so a busy machine starts no promotion.
"""

import subprocess
from contextlib import ExitStack

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from harness.redis_server import RedisServer
from harness.waiting import free_port, wait_for, wait_for_equal

SERVICE = "mill"
PASSWORD, SENTINEL_PASSWORD = "hush-store", "hush-sentinel"

_NEVER_MS, _SOON_MS = 60_000, 500
_REPLICATED = {
    "requirepass": PASSWORD,
    "masterauth": PASSWORD,
    "repl_diskless_sync_delay": 0,
    "repl_ping_replica_period": 1,
}


def is_primary(server):
    return server.client.info("replication")["role"] == "master"


def wait_for_replica(primary):
    """Returns once a replica has all that the primary has now."""
    offset = primary.client.info("replication")["master_repl_offset"]

    def has_caught_up():
        replica = primary.client.info("replication").get("slave0")
        return replica and replica["state"] == "online" and replica["offset"] >= offset

    wait_for(has_caught_up, "a replica")


class SentinelServer(RedisServer):
    def __init__(self, folder, primary, *, server):
        self._primary = primary
        super().__init__(folder, server=server, requirepass=SENTINEL_PASSWORD)

    def start(self):
        self.folder.mkdir(parents=True)
        (config := self.folder / "sentinel.conf").write_text(
            f"bind 127.0.0.1\nport {self.port}\ndir {self.folder}\nlogfile log\n"
            f"requirepass {SENTINEL_PASSWORD}\n"
            f"sentinel monitor {SERVICE} 127.0.0.1 {self._primary.port} 1\n"
            f"sentinel auth-pass {SERVICE} {PASSWORD}\n"
            f"sentinel down-after-milliseconds {SERVICE} {_NEVER_MS}\n"
            f"sentinel failover-timeout {SERVICE} 3000\n"
        )
        self.process = subprocess.Popen([self._server, config, "--sentinel"])
        wait_for(self._answers, "the sentinel to start")


class SentinelGroup(ExitStack):
    """A primary, its replica and a sentinel. The URL lists a sentinel that is down first."""

    def __init__(self, folder, server=None):
        super().__init__()
        with ExitStack() as stack:
            options = {"server": server, **_REPLICATED}
            self.primary = stack.enter_context(RedisServer(folder / "primary", **options))
            options["replicaof"] = ("127.0.0.1", self.primary.port)
            self.replica = stack.enter_context(RedisServer(folder / "replica", **options))
            wait_for_replica(self.primary)
            sentinel = SentinelServer(folder / "sentinel", self.primary, server=server)
            self.sentinel = stack.enter_context(sentinel)
            wait_for(self._knows_replica, "the sentinel to find the replica")
            self.push(stack.pop_all())
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{self.sentinel.port}"
        self.url = (
            f"redis+sentinel://:{PASSWORD}@{hosts}/{SERVICE}/1"
            f"?sentinel_password={SENTINEL_PASSWORD}"
        )

    def notice_failures(self):
        self.sentinel.client.sentinel_set(SERVICE, "down-after-milliseconds", _SOON_MS)

    def order_promotion(self):
        self.sentinel.client.execute_command("SENTINEL", "FAILOVER", SERVICE)

    def wait_for_promotion(self):
        """A promotion closes the replica's connections, so ask it nothing until this returns."""
        ask = self.sentinel.client.sentinel_get_master_addr_by_name
        wait_for_equal(
            lambda: ask(SERVICE, return_responses=True)[1], self.replica.port, "the promotion"
        )

    def _knows_replica(self):
        replicas = self.sentinel.client.sentinel_slaves(SERVICE)
        return any(replica["master-link-status"] == "ok" for replica in replicas)


class Cluster(ExitStack):
    """Three primaries with a third of the slots each. The URL names them all."""

    def __init__(self, folder, server=None):
        super().__init__()
        self._folder, self._server = folder, server
        self._nodes = []
        self.primaries = [self._add_node() for _ in range(3)]
        for number, node in enumerate(self.primaries):
            first, end = (REDIS_CLUSTER_HASH_SLOTS * n // 3 for n in (number, number + 1))
            tell(node, "ADDSLOTSRANGE", first, end - 1)
        hosts = ",".join(f"127.0.0.1:{node.port}" for node in self.primaries)
        self.url = f"redis+cluster://:{PASSWORD}@{hosts}"

    def wait_until_up(self):
        for node in self._nodes:
            wait_for(lambda node=node: "cluster_state:ok" in tell(node, "INFO"), "the cluster")

    def first_owner(self, key):
        """The primary that was given the slot of `key`."""
        ends = (REDIS_CLUSTER_HASH_SLOTS * number // 3 for number in (1, 2, 3))
        return next(n for n, end in zip(self.primaries, ends, strict=True) if slot_of(key) < end)

    def add_replica(self, primary):
        replica = self._add_node()
        wait_for(lambda: primary.id in tell(replica, "NODES"), "the nodes to meet")
        tell(replica, "REPLICATE", primary.id)
        wait_for_replica(primary)
        for node in self.primaries:
            wait_for(lambda node=node: f"slave {primary.id}" in tell(node, "NODES"), "the news")
        return replica

    def replace(self, failed, replica):
        """Has the other nodes notice that a primary has failed, and elect its replica."""
        others = [node for node in self._nodes if node is not failed]
        for node in others:
            node.client.config_set("cluster-node-timeout", _SOON_MS)
        wait_for(lambda: is_primary(replica), "the election")
        for node in others:
            node.client.config_set("cluster-node-timeout", _NEVER_MS)
        self._nodes = others
        self.wait_until_up()

    def _add_node(self):
        bus_port = free_port()
        node = RedisServer(
            self._folder / f"node-{len(self._nodes)}",
            server=self._server,
            cluster_enabled="yes",
            cluster_port=bus_port,
            cluster_node_timeout=_NEVER_MS,
            cluster_replica_validity_factor=0,
            **_REPLICATED,
        )
        self.enter_context(node)
        node.id = tell(node, "MYID")
        tell(node, "SET-CONFIG-EPOCH", len(self._nodes) + 1)
        for other in self._nodes:
            tell(other, "MEET", "127.0.0.1", node.port, bus_port)
        self._nodes.append(node)
        return node


def tell(node, *words):
    """The unparsed reply to a CLUSTER command."""
    return node.client.execute_command("CLUSTER", *words)


def slot_of(key):
    return key_slot(key.encode())
