"""What a worker has measured of its jobs. One thread writes these figures, and any may read."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import get_args

from tokenmill.events import FinishReason
from tokenmill.jobs import Lane, Status

# From a cached prompt on a GPU to a batch job that waited overnight.
_JOB_SECONDS = (
    *(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 7.5, 10, 15, 30),
    *(60, 120, 300, 900, 3600, 14400, 86400),
)
_GAP_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5),
    *(1, 2.5, 10, 60),
)
_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024)


class Histogram:
    """prometheus-client's takes two locks and scans its bounds: too slow for each token."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = [float(bound) for bound in bounds]
        self.counts = [0] * (len(bounds) + 1)
        """Of the values up to each bound and above the one before, and last of those above all."""
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class JobStats:
    """Every key exists from the start, so a reader never meets a dictionary that is growing."""

    def __init__(self) -> None:
        self.queue_seconds = {lane: Histogram(_JOB_SECONDS) for lane in Lane}
        self.first_token_seconds = {lane: Histogram(_JOB_SECONDS) for lane in Lane}
        self.end_to_end_seconds = {lane: Histogram(_JOB_SECONDS) for lane in Lane}
        self.token_gap_seconds = Histogram(_GAP_SECONDS)
        self.batch_size = Histogram(_BATCH_SIZES)
        self.endings = {status: 0 for status in Status if status.is_final}
        self.finished_choices: dict[FinishReason, int] = dict.fromkeys(get_args(FinishReason), 0)
        self.failovers = 0
