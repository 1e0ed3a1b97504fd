import itertools
import socket
import time
from collections.abc import Callable, Iterator, Set, Sized
from functools import cache
from pprint import pformat
from typing import TypeVar

PATIENCE_SECONDS = 90

_T = TypeVar("_T")


def wait_for(
    condition: Callable[[], _T | None], what: str = "a condition", seconds: float = PATIENCE_SECONDS
) -> _T:
    """The first true value of `condition()`. The limit only turns a hang into a failure."""
    for _ in _tries(seconds):
        if value := condition():
            return value
    raise TimeoutError(f"gave up waiting for {what}")


def wait_for_equal(
    read: Callable[[], object], expected: object, what: str, seconds: float = PATIENCE_SECONDS
) -> None:
    """Returns once `read()` equals `expected`. A timeout says how its last value differed."""
    for _ in _tries(seconds):
        if (value := read()) == expected:
            return
    raise TimeoutError(f"gave up waiting for {what}: {_difference(value, expected)}")


def wait_for_at_most(
    read: Callable[[], int | Sized], most: int, what: str, seconds: float = PATIENCE_SECONDS
) -> None:
    """Returns once `read()` is, or holds, no more than `most`. A timeout shows its last value."""
    for _ in _tries(seconds):
        value = read()
        if (count := len(value) if isinstance(value, Sized) else value) <= most:
            return
    listing = f":\n{pformat(value, sort_dicts=False)}" if isinstance(value, Sized) else ""
    raise TimeoutError(f"gave up waiting for {what}: wanted at most {most}, got {count}{listing}")


def wait_for_empty(read: Callable[[], Sized], what: str, seconds: float = PATIENCE_SECONDS) -> None:
    """Returns once `read()` holds nothing. A timeout lists what is left."""
    wait_for_at_most(read, 0, what, seconds)


def _tries(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() <= deadline:
        time.sleep(0.02)
        yield


def _difference(value: object, expected: object) -> str:
    if isinstance(value, Set) and isinstance(expected, Set):
        extra, missing = (sorted(each, key=repr) for each in (value - expected, expected - value))
        return f"extra {pformat(extra)}, missing {pformat(missing)}"
    return f"wanted {pformat(expected)}, got {pformat(value)}"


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
