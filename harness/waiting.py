import itertools
import socket
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import TypeVar

PATIENCE_SECONDS = 90

_T = TypeVar("_T")


def wait_for(
    condition: Callable[[], _T | None], what: str = "a condition", seconds: float = PATIENCE_SECONDS
) -> _T:
    """The first true value of `condition()`. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)
    return value


def free_port() -> int:
    """A port that stays free until its server has started, or restarted.

    The system's own choice may go to another test run, or to an outgoing connection, in between.
    """
    _, ports = _own_ports()
    with next(filter(None, map(_bound, ports))) as probe:
        return int(probe.getsockname()[1])


@cache
def _own_ports() -> tuple[socket.socket, Iterator[int]]:
    """A block below the ephemeral range. Holding its first port keeps other test runs out of it."""
    for first in range(12_000, 22_000, 500):
        if claim := _bound(first):
            return claim, itertools.cycle(range(first + 1, first + 500))
    raise RuntimeError("no block of ports is free")


def _bound(port: int) -> socket.socket | None:
    probe = socket.socket()
    try:
        probe.bind(("127.0.0.1", port))
    except OSError:
        probe.close()
        return None
    return probe
