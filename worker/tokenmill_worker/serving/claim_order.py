"""In which shard a worker claims next.

It claims in one at a time, or two would fill the same room. The most urgent lane goes first. Within
a lane, shards take turns on a small fleet. On a large one a worker stays with the shard in which it
has the most jobs, since each shard that it writes to costs an exchange.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tokenmill.broker.consumer import Room, Waiting

_TURN_SECONDS = 0.25
"""A shard that has not answered by then no longer holds up the others."""


@dataclass(slots=True)
class ShardDemand:
    """What a worker knows of the jobs that wait in one shard."""

    waiting: Waiting | None = None
    is_woken: bool = False
    """A job has come since the last exchange."""
    too_little: list[Room] | None = None
    """The room in which the next job there did not fit."""
    claimed_at: float = -math.inf

    @property
    def priority(self) -> int:
        return self.waiting.priority if self.waiting and not self.is_woken else 0

    def forget(self) -> None:
        self.waiting, self.is_woken = None, False

    def may_fit(self, room: list[Room]) -> bool:
        free = room[self.priority]
        before = self.too_little[self.priority] if self.too_little else Room(0, 0)
        has_grown = free.sequences > before.sequences or free.tokens > before.tokens
        return free.sequences > 0 and has_grown


class ClaimOrder:
    def __init__(self) -> None:
        self.demands: dict[str, ShardDemand] = {}
        self.num_workers = 1
        self._claiming_in: str | None = None
        self._claiming_until = -math.inf

    def next_shard(self, count_jobs: Callable[[], Mapping[str, int]], now: float) -> str | None:
        """None if no job is known to wait. `count_jobs` gives the worker's own, by shard."""
        wanting = {name: it for name, it in self.demands.items() if it.waiting or it.is_woken}
        if len(wanting) <= 1:
            return next(iter(wanting), None)
        num_jobs = count_jobs()
        home = max(self.demands, key=lambda name: num_jobs.get(name, 0))
        waited_at_home = it.seconds if (it := self.demands[home].waiting) else math.inf
        # So that each shard has a visit about once a second from the fleet as a whole.
        patience = self.num_workers / len(self.demands) - 1

        def place(name: str) -> tuple[int, bool, bool, bool, float]:
            demand = wanting[name]
            lags = bool(demand.waiting and demand.waiting.seconds > 2 * waited_at_home + 1)
            is_due = lags or now - demand.claimed_at >= patience
            stays = name == home and not is_due
            return demand.priority, not demand.waiting, not is_due, not stays, demand.claimed_at

        return min(wanting, key=place)

    def busy_seconds(self, now: float) -> float:
        """How long a claim that is under way may yet keep the next one waiting."""
        return max(self._claiming_until - now, 0)

    def begin(self, shard: str, now: float) -> None:
        self._claiming_in, self._claiming_until = shard, now + _TURN_SECONDS

    def end(self, shard: str) -> None:
        if self._claiming_in == shard:
            self._claiming_in, self._claiming_until = None, -math.inf
