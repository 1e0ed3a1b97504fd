"""The autoscaling rule: how many workers a backlog calls for.

The front end reports this number, and the autoscaler of `tokenmill serve` steers by it.
"""

import math
from dataclasses import dataclass

from tokenmill.broker.fleet import PoolState

PATIENCE_SECONDS = 1.0
"""A job that has waited this long shows that the workers are full."""


@dataclass(frozen=True, slots=True)
class Backlog:
    unfinished_jobs: int
    max_batch: int
    measured_capacity: float = math.inf
    """Jobs that a full worker held. Jobs with many choices or long prompts fill one sooner."""

    @property
    def workloads(self) -> float:
        """How many workers it fills."""
        return self.unfinished_jobs / max(1, min(self.max_batch, self.measured_capacity))

    def wanted_workers(self, serving_workers: int) -> int:
        # One reading may catch workers between batches, so a measurement at most doubles the pool.
        most = max(self.unfinished_jobs / self.max_batch, 2 * serving_workers, 1)
        return math.ceil(min(self.workloads, most))


def wanted_workers(state: PoolState) -> int:
    """From one reading of a pool, and so without the autoscaler's limits and delays."""
    lanes = state.backlog
    unfinished = sum(lane.unfinished for lane in lanes)
    max_batch = max((worker.max_batch for worker in state.workers), default=0)
    if not max_batch:  # only a worker can say what it holds
        return min(unfinished, 1)
    running = unfinished - sum(lane.waiting for lane in lanes)
    is_late = any(lane.oldest_waiting_seconds >= PATIENCE_SECONDS for lane in lanes)
    capacity = running / len(state.workers) if running and is_late else math.inf
    return Backlog(unfinished, max_batch, capacity).wanted_workers(len(state.workers))
