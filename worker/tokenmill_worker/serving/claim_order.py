"""In which shard a worker claims next.

It claims in one at a time, or two would fill the same room. The most urgent lane goes first. Within
a lane, on a small fleet, it goes where the next job's tenant has lately had least from it, and
otherwise takes turns. On a large one it stays with the shard in which it has the most jobs,
since each shard that it writes to costs an exchange.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tokenmill.broker.consumer import Room, Waiting

_TURN_SECONDS = 0.25
"""A shard that has not answered by then no longer holds up the others."""
_PATIENCE = (math.inf, 8, 16)
"""By priority: the claims above a lane after which it gets a job in, as within a shard."""


@dataclass(slots=True)
class ShardDemand:
    """What a worker knows of the jobs that wait in one shard."""

    waiting: Waiting | None = None
    is_woken: bool = False
    """A job has come since the last exchange."""
    may_wait: bool = False
    """No client waits on the connection for any of those jobs."""
    too_little: list[Room] | None = None
    """The room in which the next job there did not fit."""
    claimed_at: float = -math.inf
    answer_due_at: float = math.inf
    """Of the exchange that is under way."""
    passed_over: list[int] = field(default_factory=list)
    """The priorities of the claims in other shards that have gone ahead of its waiting lane."""

    @property
    def passed_over_by(self) -> int | None:
        """None unless its lane is starving."""
        is_starving = self.waiting and len(self.passed_over) >= _PATIENCE[self.waiting.priority]
        return self.passed_over[-1] if is_starving else None

    @property
    def priority(self) -> int:
        if (promoted := self.passed_over_by) is not None:
            return promoted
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
        self.served = Counter[str]()
        """Each tenant's recent tokens on this worker."""
        self._claiming_in: str | None = None
        self._claiming_until = -math.inf

    def next_shard(self, count_jobs: Callable[[], Mapping[str, int]], now: float) -> str | None:
        """None if no job is known to wait. `count_jobs` gives the worker's own, by shard."""
        wanting = {
            name: it
            for name, it in self.demands.items()
            if (it.waiting or it.is_woken) and now < it.answer_due_at
        }
        if len(wanting) <= 1:
            return next(iter(wanting), None)
        num_jobs = count_jobs()
        home = max(self.demands, key=lambda name: num_jobs.get(name, 0))
        waited_at_home = it.seconds if (it := self.demands[home].waiting) else math.inf
        # So that each shard has a visit about once a second from the fleet as a whole.
        patience = self.num_workers / len(self.demands) - 1

        def place(name: str) -> tuple[float, ...]:
            demand = wanting[name]
            lags = bool(demand.waiting and demand.waiting.seconds > 2 * waited_at_home + 1)
            is_due = lags or now - demand.claimed_at >= patience
            stays = name == home and not is_due
            served = self.served[demand.waiting.tenant] if demand.waiting else math.inf
            return (
                demand.priority,
                not demand.waiting,
                not is_due,
                not stays,
                served,
                demand.claimed_at,
            )

        return min(wanting, key=place)

    def fade(self) -> None:
        """Called about once a second."""
        self.served = +Counter({name: int(0.9 * tokens) for name, tokens in self.served.items()})

    def busy_seconds(self, now: float) -> float:
        """How long a claim that is under way may yet keep the next one waiting."""
        return max(self._claiming_until - now, 0)

    def note_claims(self, shard: str, priorities: list[int], room: list[Room], now: float) -> None:
        self.demands[shard].claimed_at = now
        for name, demand in self.demands.items():
            lane = demand.waiting.priority if demand.waiting else 0
            if name == shard or not lane or room[lane].in_use:
                demand.passed_over = []
            else:
                above = [priority for priority in priorities if priority < lane]
                demand.passed_over = [*demand.passed_over, *above][-int(_PATIENCE[lane]) :]

    def begin(self, shard: str, now: float, *, may_claim: bool) -> None:
        self.demands[shard].answer_due_at = now + _TURN_SECONDS
        if may_claim:
            self._claiming_in, self._claiming_until = shard, now + _TURN_SECONDS

    def end(self, shard: str) -> None:
        self.demands[shard].answer_due_at = math.inf
        if self._claiming_in == shard:
            self._claiming_in, self._claiming_until = None, -math.inf
