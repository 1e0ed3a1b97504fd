"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import time
from collections import deque
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_RATE_SECONDS = 60
_LOG_SECONDS = 10


class Meter:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[figures]}", markup=False),
            console=console,
            auto_refresh=False,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None, figures="")
        self._samples: deque[tuple[float, int]] = deque()
        self._logged_status, self._logged_at = "", 0.0

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def show(self, batch: dict[str, Any]) -> None:
        now, status, counts = time.monotonic(), batch["status"], batch["request_counts"]
        done, total = counts["completed"] + counts["failed"], counts["total"]
        figures = describe(done, counts["failed"], total, self._rate(now, done)) if total else ""
        self._bar.update(
            self._task, description=status, completed=done, total=total or None, figures=figures
        )
        if self._console.is_terminal:
            self._bar.refresh()
        elif status != self._logged_status or now - self._logged_at >= _LOG_SECONDS:
            self._console.print(f"{status} {figures}".strip())
            self._logged_status, self._logged_at = status, now

    def _rate(self, now: float, done: int) -> float:
        """Over the last minute, so rows from before a reattachment do not count."""
        self._samples.append((now, done))
        while len(self._samples) > 2 and now - self._samples[1][0] > _RATE_SECONDS:
            self._samples.popleft()
        then, done_then = self._samples[0]
        return (done - done_then) / (now - then) if now > then else 0.0


def describe(done: int, failed: int, total: int, rate: float) -> str:
    parts = [f"{done:,}/{total:,} rows"]
    if failed:
        parts.append(f"{failed:,} failed")
    if rate > 0:
        parts.append(f"{rate:,.{1 if rate >= 1 else 2}f} rows/s")
        parts.append(f"{timedelta(seconds=round((total - done) / rate))} left")
    return ", ".join(parts)
