"""An engine that the worker starts itself, with `--engine-command`."""

import logging
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)

_KEEPER = Path(__file__).with_name("keeper.py")
_KEPT_LINES = 40
_LONGEST_LINE = 4096
_STOP_SECONDS = 10.0
_LAST_OUTPUT_SECONDS = 1.0


class EngineProcess:
    def __init__(self, command: str, values: Mapping[str, str], api_key: str | None) -> None:
        """Each of `values` takes the place of its {name} in the command, as a port does."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.is_quiet = False
        """Its output is then logged only for debugging, since it has a line for every call."""
        self._api_key = api_key
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        known = {**values, "port": str(port)}
        words = [
            re.sub(r"\{(\w+)\}", lambda name: known.get(name[1], name[0]), word)
            for word in shlex.split(command)
        ]
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", _KEEPER, *words],
            env={k: v for k, v in os.environ.items() if not k.startswith("TOKENMILL_")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that a signal to the worker's group lets the worker drain
        )
        self._reader = threading.Thread(target=self._read, name="engine-output", daemon=True)
        self._reader.start()
        logger.info("started %s on port %d, in process group %d", words[0], port, self._keeper.pid)

    @property
    def has_ended(self) -> bool:
        return self._keeper.poll() is not None

    def stop(self) -> list[str]:
        """Returns the last lines of its output. If it had ended, the very last says how."""
        assert self._keeper.stdin
        if not self._keeper.stdin.closed:
            self._keeper.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._keeper.wait(_STOP_SECONDS)
            with suppress(ProcessLookupError, PermissionError):  # in case the keeper was killed
                os.killpg(self._keeper.pid, signal.SIGKILL)
            self._reader.join(_LAST_OUTPUT_SECONDS)
        return list(self._lines)

    def _read(self) -> None:
        assert self._keeper.stdout
        with self._keeper.stdout as output:
            while data := output.readline(_LONGEST_LINE):
                line = data.decode(errors="replace").rstrip()
                if line := line.replace(self._api_key, "***") if self._api_key else line:
                    self._lines.append(line)
                    logger.log(logging.DEBUG if self.is_quiet else logging.INFO, "engine: %s", line)
