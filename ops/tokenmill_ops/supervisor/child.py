"""One supervised process: started, restarted with backoff, and stopped."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from tokenmill.errors import StartupError

CAUSE_DESCRIPTOR_VARIABLE = "TOKENMILL_SUPERVISOR_FD"
"""Names the open file in which a child leaves the one line on why it could not start."""
GRACE_SECONDS = 30.0

_LAUNCHER = Path(__file__).with_name("launch.py")
_FIRST_BACKOFF_SECONDS = 0.25
_LONGEST_BACKOFF_SECONDS = 30.0
_HEALTHY_RUN_SECONDS = 60.0
_CRASHED_STARTS = 3

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Service:
    name: str
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added to the supervisor's environment. An empty one is taken out of it."""
    inherited_descriptors: Sequence[int] = ()
    log: Path | None = None
    """Where its output goes, if not to the supervisor's."""
    grace_seconds: float = GRACE_SECONDS
    """From SIGTERM to SIGKILL."""
    explain_exit: Callable[[str], str | None] | None = None
    """From its `log` to a better cause than the last line, if there is one."""
    may_retire: bool = False
    """Whether an exit with status 0 is a stop that was asked for, and no crash."""


def tokenmill_command(*arguments: str) -> list[str]:
    # -P keeps the working directory off sys.path, as the installed script does.
    return [sys.executable, "-P", "-m", "tokenmill_ops", *arguments]


def backoff_seconds(failures: int) -> float:
    return min(_LONGEST_BACKOFF_SECONDS, _FIRST_BACKOFF_SECONDS * 2.0 ** min(failures - 1, 16))


class Child:
    """Nothing happens between calls of `tend`, which must come from the main thread: Linux ties a
    process to the thread that started it."""

    def __init__(self, service: Service, *, is_proven: bool = False) -> None:
        self.service = service
        self.is_proven = is_proven
        """Set once the service has been seen to work. Until then, failing to start is final."""
        self.cores: Sequence[int] = ()
        """Where the next process starts. Empty for anywhere."""
        self.has_retired = False
        """Whether it has stopped at the request of someone other than the supervisor."""
        self._process: subprocess.Popen[bytes] | None = None
        self._cause_file: IO[bytes] | None = None
        self._failures = 0
        self._starts_at = 0.0
        self._killed_at: float | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def is_on_first_try(self) -> bool:
        return self._process is not None and not self._failures

    @property
    def has_failed(self) -> bool:
        return self._failures > 0

    @property
    def is_stopping(self) -> bool:
        return self._killed_at is not None

    @property
    def has_stopped(self) -> bool:
        return self.is_stopping and self._process is None

    def tend(self) -> None:
        """Starts, reaps or kills the process, as is due. Raises StartupError if it cannot start."""
        now = time.monotonic()
        if self._process is None:
            if not self.is_stopping and now >= self._starts_at:
                try:
                    self._start(now)
                except OSError as error:  # a full disk has no room for its log
                    self._plan_restart(0, f"{self.service.name} cannot start: {error}", now)
        elif (status := self._process.poll()) is not None:
            cause = self._clean_up() or self._logged_cause(status)
            if self.is_stopping:
                return
            if self.service.may_retire and status == 0 and not cause:
                logger.info("%s has been drained", self.service.name)
                self.has_retired, self._killed_at = True, now
            else:
                self._plan_restart(status, cause, now)
        elif self._killed_at is not None and now >= self._killed_at:
            logger.warning("%s did not stop in time and is killed", self.service.name)
            self.kill()

    def stop(self) -> None:
        """Sends SIGTERM. `tend` follows it with SIGKILL after the grace period."""
        if not self.is_stopping:
            self._killed_at = time.monotonic() + self.service.grace_seconds
            if self._process:
                self._process.terminate()

    def kill(self) -> None:
        self._killed_at = float("inf")
        if self._process:
            self._process.kill()

    def replace(self) -> None:
        """Kills the process, for `tend` to start another."""
        if self._process:
            self._process.kill()

    def _start(self, now: float) -> None:
        service = self.service
        self._starts_at = now
        self._cause_file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the process
        descriptor = self._cause_file.fileno()
        launcher = [sys.executable, "-I", "-S", str(_LAUNCHER), str(os.getpid())]
        with ExitStack() as stack:
            output = stack.enter_context(service.log.open("wb")) if service.log else None
            self._process = subprocess.Popen(
                [*launcher, ",".join(map(str, self.cores)), *service.command],
                env=_environment(service.variables) | {CAUSE_DESCRIPTOR_VARIABLE: str(descriptor)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=(descriptor, *service.inherited_descriptors),
                start_new_session=True,  # Ctrl-C reaches only the supervisor, which keeps order
            )
        logger.info("started %s as process %d", service.name, self._process.pid)

    def _clean_up(self) -> str | None:
        """Ends whatever the process left running. Returns the cause that it reported, if any."""
        process, cause_file = self._process, self._cause_file
        self._process = self._cause_file = None
        if process is None or cause_file is None:
            return None
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        with cause_file:
            cause_file.seek(0)
            return cause_file.read().decode(errors="replace")

    def _logged_cause(self, status: int) -> str | None:
        if status <= 0 or self.service.log is None:
            return None
        log, explain = self.service.log.read_text(errors="replace"), self.service.explain_exit
        causes = [cause] if explain and (cause := explain(log)) else log.strip().splitlines()[-1:]
        return ": ".join([f"{self.service.name} {_describe_exit(status)}", *causes])

    def _plan_restart(self, status: int, stated_cause: str | None, now: float) -> None:
        name = self.service.name
        was_healthy = now - self._starts_at >= _HEALTHY_RUN_SECONDS and self.is_proven
        self._failures = 1 if was_healthy else self._failures + 1
        # A crash may come from outside or from one job, so it says little about the next attempt.
        if not self.is_proven and (stated_cause or self._failures >= _CRASHED_STARTS):
            raise StartupError(stated_cause or f"{name} {_describe_exit(status)}")
        pause = backoff_seconds(self._failures)
        self._starts_at = now + pause
        cause = stated_cause or f"it {_describe_exit(status)}"
        logger.warning("restarting %s in %g s: %s", name, pause, cause)


def _environment(variables: Mapping[str, str]) -> dict[str, str]:
    # Settings are read from variables in either case.
    inherited = {name: value for name, value in os.environ.items() if name.upper() not in variables}
    return inherited | {name: value for name, value in variables.items() if value}


def _describe_exit(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


async def stop_together(children: Collection[Child]) -> None:
    for child in children:
        child.stop()
    while not all(child.has_stopped for child in children):
        await asyncio.sleep(0.02)
        for child in children:
            child.tend()
