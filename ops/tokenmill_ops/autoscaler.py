"""How many workers a pool should have: a pure function of its backlog and of what came before.

- The first job starts the first worker at once.
- More start only when a job has waited `patience_seconds`, and then as many as the backlog fills.
  Workers that are still loading count, so a slow cold start adds no extra ones.
- A worker goes when it has not been needed for `idle_seconds`. It is kept until the others could
  take its jobs with room to spare, so a load near a boundary does not flap.
"""

import math
from dataclasses import dataclass

from tokenmill.scaling import PATIENCE_SECONDS, Backlog

_SCALE_DOWN_FILL = 0.7
"""How full the remaining workers may be after one goes."""
_MEASUREMENT_LIFETIME = 10
"""In idle periods. After that the pool tries fewer workers, in case its jobs have got smaller."""


@dataclass(frozen=True, slots=True)
class Policy:
    min_workers: int
    max_workers: int
    idle_seconds: float
    patience_seconds: float = PATIENCE_SECONDS


@dataclass(frozen=True, slots=True)
class Demand:
    unfinished_jobs: int
    waiting_jobs: int
    oldest_waiting_seconds: float
    serving_workers: int
    loading_workers: int
    max_batch: int


@dataclass(frozen=True, slots=True)
class Scale:
    """A decision, with all that the next one needs to remember."""

    needed_at: tuple[float, ...] = ()
    """When each worker was last needed, oldest worker first."""
    unsettled_at: float = -math.inf
    """When a worker was last missing or loading."""
    measured_capacity: float = math.inf
    """As `Backlog` has it."""
    measured_at: float = -math.inf

    @property
    def workers(self) -> int:
        return len(self.needed_at)


def decide(policy: Policy, previous: Scale, demand: Demand, now: float) -> Scale:
    is_settled = 0 < previous.workers <= demand.serving_workers
    unsettled_at = previous.unsettled_at if is_settled else now
    is_late = demand.waiting_jobs > 0 and demand.oldest_waiting_seconds >= policy.patience_seconds

    measured_capacity, measured_at = previous.measured_capacity, previous.measured_at
    running_jobs = demand.unfinished_jobs - demand.waiting_jobs
    if is_late and running_jobs > 0 and now - unsettled_at >= policy.patience_seconds:
        measured_capacity, measured_at = running_jobs / demand.serving_workers, now
    elif not previous.workers or now - measured_at > _MEASUREMENT_LIFETIME * policy.idle_seconds:
        measured_capacity = math.inf

    backlog = Backlog(demand.unfinished_jobs, demand.max_batch, measured_capacity)
    wanted = backlog.wanted_workers(demand.serving_workers)
    to_start = wanted if is_late else min(wanted, 1)
    # A worker's idle time counts from when it serves, or a slow start would outlast it.
    to_keep = previous.workers if demand.loading_workers else backlog.workloads / _SCALE_DOWN_FILL
    needed = max(policy.min_workers, to_start, min(math.ceil(to_keep), previous.workers))
    needed = min(needed, policy.max_workers)

    spare = (at for at in previous.needed_at[needed:] if now - at < policy.idle_seconds)
    return Scale((*[now] * needed, *spare), unsettled_at, measured_capacity, measured_at)
