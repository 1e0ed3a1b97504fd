"""The builds of Redis and Valkey that the store's tests run on, and ways to set them up."""

import os
import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.cluster import wait_for_replica
from harness.redis_server import RedisServer
from harness.waiting import free_port
from tokenmill_ops.store import bundled_server, find_server

ROOT = Path(__file__).parents[2]
CURRENT_REDIS, CURRENT_VALKEY = (
    pytest.param(
        ROOT / ".venv-stores" / name / "bin" / name, id=f"conda-{name}", marks=pytest.mark.slow
    )
    for name in ("redis-server", "valkey-server")
)
SERVERS = [
    *(pytest.param(path, id=path.name) for path in sorted({bundled_server(), find_server()})),
    CURRENT_REDIS,
    CURRENT_VALKEY,
]
"""The bundled Valkey, the machine's own server if it has one, and conda-forge's two."""

[DOCUMENTED_RULES] = re.findall(
    r"^ACL SETUSER \S+ on >\S+ (.+)$", (ROOT / "docs/deployment.md").read_text(), re.M
)


def installed(path):
    """Without it the test is skipped, except in CI, where it fails."""
    if not path.exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"needs {path}, which .ci/run installs")
    return path


def add_user(server, rules):
    """Returns the URL with which it logs in."""
    server.client.execute_command("ACL SETUSER", "valkey", "reset", "on", ">hush", *rules.split())
    return server.url.replace("//", "//valkey:hush@")


class OneAddress(ExitStack):
    """A primary and its replica. Like a DNS name, `url` decides only where new connections go."""

    def __init__(self, folder, server=None):
        super().__init__()
        self._link = folder / "link"
        self.url = f"unix://{self._link}"
        self.old, self.new = (
            self.enter_context(
                RedisServer(
                    folder / name,
                    server=server,
                    unixsocket="socket",
                    repl_diskless_sync_delay=0,
                    repl_ping_replica_period=1,
                )
            )
            for name in ("old", "new")
        )
        self.new.client.replicaof("127.0.0.1", self.old.port)
        self.lead_to(self.old)
        wait_for_replica(self.old)

    def lead_to(self, server):
        (spare := self._link.with_name("spare")).symlink_to(server.folder / "socket")
        spare.replace(self._link)

    def promote(self):
        """The old primary then follows no server, so nothing that is published reaches it."""
        self.old.client.config_set("min-replicas-to-write", 2)  # so that no write is lost
        wait_for_replica(self.old)
        self.new.client.replicaof("NO", "ONE")
        self.old.client.replicaof("127.0.0.1", free_port())
