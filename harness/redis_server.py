import shutil
import subprocess
from pathlib import Path
from typing import Any, Self

import redis

from harness.waiting import free_port, wait_for
from tokenmill_ops.store import find_server


class RedisServer:
    """A real server on loopback that syncs every write. Options are spelt with underscores."""

    def __init__(self, folder: Path, *, server: Path | None = None, **options: Any) -> None:
        self.folder = folder
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(
            self.url, password=options.get("requirepass"), decode_responses=True, protocol=2
        )
        self._server = server or find_server()
        defaults = {"bind": "127.0.0.1", "appendonly": "yes", "appendfsync": "always", "save": ""}
        self._options = defaults | {"port": self.port, "dir": folder, "logfile": "log"} | options
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        command = [str(self._server)]
        for name, value in self._options.items():
            words = value if isinstance(value, tuple) else (value,)
            command += [f"--{name.replace('_', '-')}", *map(str, words)]
        self.process = subprocess.Popen(command)
        wait_for(self._answers, "Redis to start")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.client.close()

    def restart(self, *, empty: bool = False) -> None:
        self.kill()
        if empty:
            shutil.rmtree(self.folder)
        self.start()

    def _answers(self) -> bool:
        assert self.process.poll() is None, f"Redis exited; see {self.folder}"
        try:
            return bool(self.client.ping())
        except redis.ConnectionError:
            return False
