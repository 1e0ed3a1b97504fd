"""The jobs that a worker holds: what each still owes the log, and how much room they leave."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tokenmill.broker.consumer import Room, Write
from tokenmill.broker.footprint import Footprint
from tokenmill.events import Ended, Event, Finished, Prefilled, Token, encode_event
from tokenmill.jobs import Job, Lane
from tokenmill_worker.interface import Capacity


@dataclass(slots=True, eq=False)
class JobLease:
    """One tenure of one job. A job that comes back to this worker gets a new one."""

    job: Job
    token: str
    priority: int
    footprint: Footprint
    is_suspect: bool = False
    logged: int = 0
    """Entries that the store has confirmed."""
    unconfirmed: list[str] = field(default_factory=list)
    ending: Ended | None = None
    generated_tokens: int = 0
    finished_choices: int = 0
    cached_tokens: int = 0
    progress_at_claim: int = 0
    is_stopping: bool = False
    has_stopped: bool = False
    """The engine has let go of it, so its next write hands it back."""

    def replay(self, log: Sequence[Event]) -> None:
        for event in log:
            self._count(event)
        self.logged = len(log)
        self.progress_at_claim = self.generated_tokens + self.finished_choices

    def record(self, event: Event) -> None:
        if isinstance(event, Ended):
            self.ending = event
        else:
            self._count(event)
            self.unconfirmed.append(encode_event(event).decode())

    def to_write(self) -> Write:
        ending = self.ending
        return Write(
            self.job.id,
            self.token,
            self.logged,
            self.unconfirmed.copy(),
            self.generated_tokens,
            self.finished_choices,
            (ending.status, ending.code, ending.message) if ending else None,
            self.has_stopped,
        )

    def confirm(self, write: Write) -> None:
        self.logged += len(write.events)
        del self.unconfirmed[: len(write.events)]

    @property
    def runs_alone(self) -> bool:
        progress = self.generated_tokens + self.finished_choices
        return self.is_suspect and self.ending is None and progress == self.progress_at_claim

    @property
    def takes_room(self) -> bool:
        return not (self.ending or self.is_stopping)

    @property
    def least_tokens(self) -> int:
        """What one of its choices needs. A prefix that was cached is most likely shared."""
        grown = min(self.generated_tokens // self.job.num_choices, self.footprint.growth_tokens)
        return max(self.footprint.least_tokens + grown - self.cached_tokens, 0)

    def usage(self, capacity: Capacity) -> tuple[int, int]:
        """Its sequences and tokens, counted as the claiming script counts them."""
        choices = self.job.num_choices - self.finished_choices
        most = min(self.footprint.most_tokens, capacity.tokens // 2) - self.cached_tokens
        return min(choices, math.ceil(capacity.sequences / 2)), max(self.least_tokens, most)

    def _count(self, event: Event) -> None:
        if isinstance(event, Token):
            self.generated_tokens += 1
        elif isinstance(event, Finished):
            self.finished_choices += 1
        elif isinstance(event, Prefilled):
            self.cached_tokens = event.cached_tokens


def free_room(leases: Iterable[JobLease], capacity: Capacity) -> list[Room]:
    """For each lane, what is left by the jobs that are at least as urgent."""
    room = {lane: Room(capacity.sequences, capacity.tokens) for lane in Lane}
    by_priority = list(room.values())
    for lease in leases:
        if lease.runs_alone:
            return [Room(0, 0) for _ in Lane]
        if not lease.takes_room:
            continue
        sequences, tokens = lease.usage(capacity)
        room[lease.job.lane].in_use = True
        for each in by_priority[lease.priority :]:
            each.sequences -= sequences
            each.tokens -= tokens
    return by_priority


def displaced(
    leases: Iterable[JobLease], capacity: Capacity, by_priority: int = -1
) -> list[JobLease]:
    """The jobs less urgent than `by_priority` that no longer fit, given oldest claim first.

    A job fits by the rule that it was claimed by, or it would be claimed again at once.
    """
    sequences, tokens = capacity.sequences, capacity.tokens
    running = sorted((each for each in leases if each.takes_room), key=lambda each: each.priority)
    found = []
    for lease in running:
        fits = lease is running[0] or (sequences > 0 and tokens >= lease.least_tokens)
        if lease.priority > by_priority and not fits:
            found.append(lease)
        else:
            its_sequences, its_tokens = lease.usage(capacity)
            sequences, tokens = sequences - its_sequences, tokens - its_tokens
    return found
