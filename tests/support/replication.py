"""A real Sentinel group on loopback.

It notices no failure until a test tells it to, so a busy machine starts no promotion.
"""

import subprocess
from contextlib import ExitStack

from harness.cluster import NEVER_MS, PASSWORD, REPLICATED, SOON_MS, wait_for_replica
from harness.redis_server import RedisServer
from harness.waiting import free_port, wait_for, wait_for_equal

SERVICE = "mill"
SENTINEL_PASSWORD = "hush-sentinel"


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
            f"sentinel down-after-milliseconds {SERVICE} {NEVER_MS}\n"
            f"sentinel failover-timeout {SERVICE} 3000\n"
        )
        self.process = subprocess.Popen([self._server, config, "--sentinel"])
        wait_for(self._answers, "the sentinel to start")


class SentinelGroup(ExitStack):
    """A primary, its replica and a sentinel. The URL lists a sentinel that is down first."""

    def __init__(self, folder, server=None):
        super().__init__()
        with ExitStack() as stack:
            options = {"server": server, **REPLICATED}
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
        self.sentinel.client.sentinel_set(SERVICE, "down-after-milliseconds", SOON_MS)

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
