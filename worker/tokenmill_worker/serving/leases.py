"""A job that a worker holds: how far it has come, and what it still owes the log."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

from tokenmill.broker.consumer import Write
from tokenmill.broker.footprint import Footprint
from tokenmill.events import Ended, Event, Finished, Prefilled, Token, encode_event
from tokenmill.jobs import Job


class LeaseState(IntEnum):
    """A lease may skip states, but never goes back."""

    ISOLATED = auto()
    """Its job is on its last attempt, and has the worker to itself until it logs a token."""
    RUNNING = auto()
    STOPPING = auto()
    """The engine has been told to let go of the job, and may still be inside a step with it."""
    STOPPED = auto()
    """The engine has let go, so the next write hands the job back."""
    ENDED = auto()
    """The next write ends the job."""


@dataclass(slots=True, eq=False)
class JobLease:
    """One tenure of one job. A job that comes back to this worker gets a new one."""

    job: Job
    token: str
    priority: int
    footprint: Footprint
    state: LeaseState = LeaseState.RUNNING
    """Changed only by `advance`."""
    logged: int = 0
    """Entries that the store has confirmed."""
    unconfirmed: list[str] = field(default_factory=list)
    ending: Ended | None = None
    generated_tokens: int = 0
    finished_choices: int = 0
    cached_tokens: int = 0
    is_cut_short: bool = False
    """A choice has run into its length limit."""

    def advance(self, state: LeaseState) -> None:
        """Does nothing to a lease that is already further on."""
        self.state = max(self.state, state)

    def replay(self, log: Sequence[Event]) -> None:
        for event in log:
            self._count(event)
        self.logged = len(log)

    def record(self, event: Event) -> None:
        if isinstance(event, Ended):
            self.ending = event
            self.advance(LeaseState.ENDED)
            return
        self._count(event)
        self.unconfirmed.append(encode_event(event).decode())
        if self.state is LeaseState.ISOLATED and not isinstance(event, Prefilled):
            self.advance(LeaseState.RUNNING)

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
            hands_back=self.state is LeaseState.STOPPED,
            needed_tokens=self.needed_tokens,
            is_cut_short=self.is_cut_short,
        )

    def confirm(self, write: Write) -> None:
        self.logged += len(write.events)
        del self.unconfirmed[: len(write.events)]

    @property
    def takes_room(self) -> bool:
        return self.state <= LeaseState.RUNNING

    @property
    def needed_tokens(self) -> int:
        """The KV cache that one of its choices needs by now, on a worker that has none of it."""
        grown = min(self.generated_tokens // self.job.num_choices, self.footprint.growth_tokens)
        return self.footprint.least_tokens + grown

    def _count(self, event: Event) -> None:
        if isinstance(event, Token):
            self.generated_tokens += 1
        elif isinstance(event, Finished):
            self.finished_choices += 1
            self.is_cut_short |= event.reason == "length"
        elif isinstance(event, Prefilled):
            self.cached_tokens = event.cached_tokens
