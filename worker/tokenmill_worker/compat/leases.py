"""Release 1's lease, whose state was a set of flags."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.broker.footprint import Footprint
from tokenmill.events import Ended, Event
from tokenmill.jobs import Job
from tokenmill_worker.interface import Capacity
from tokenmill_worker.serving import room
from tokenmill_worker.serving.leases import JobLease, LeaseState


@dataclass(init=False, eq=False)
class Lease(JobLease):
    """The flags are kept, and the state follows from them."""

    is_suspect: bool = False
    progress_at_claim: int = 0
    is_stopping: bool = False
    has_stopped: bool = False

    def __init__(
        self,
        job: Job,
        token: str,
        priority: int,
        footprint: Footprint,
        is_suspect: bool = False,
        logged: int = 0,
        unconfirmed: list[str] | None = None,
        ending: Ended | None = None,
        generated_tokens: int = 0,
        finished_choices: int = 0,
        cached_tokens: int = 0,
        progress_at_claim: int = 0,
        is_stopping: bool = False,
        has_stopped: bool = False,
        *,
        state: LeaseState = LeaseState.RUNNING,
        is_cut_short: bool = False,
    ) -> None:
        """`dataclasses.replace` passes the last two, and the flags override the state."""
        counts = (generated_tokens, finished_choices, cached_tokens, is_cut_short)
        unconfirmed = [] if unconfirmed is None else unconfirmed
        super().__init__(
            job, token, priority, footprint, state, logged, unconfirmed, ending, *counts
        )
        self.is_suspect = is_suspect
        self.progress_at_claim = progress_at_claim
        self.is_stopping = is_stopping
        self.has_stopped = has_stopped

    @property  # type: ignore[misc]
    def state(self) -> LeaseState:
        if self.ending:
            return LeaseState.ENDED
        if self.has_stopped or self.is_stopping:
            return LeaseState.STOPPED if self.has_stopped else LeaseState.STOPPING
        return LeaseState.ISOLATED if self.runs_alone else LeaseState.RUNNING

    @state.setter
    def state(self, state: LeaseState) -> None:
        self.is_stopping |= state is LeaseState.STOPPING
        self.has_stopped |= state is LeaseState.STOPPED

    @property  # type: ignore[misc]
    def shared_tokens(self) -> int:
        """Release 1 takes a prefix that was cached for shared."""
        return self.cached_tokens

    @shared_tokens.setter
    def shared_tokens(self, _: int) -> None:
        pass

    def replay(self, log: Sequence[Event]) -> None:
        super().replay(log)
        self.progress_at_claim = self.generated_tokens + self.finished_choices

    @property
    def runs_alone(self) -> bool:
        progress = self.generated_tokens + self.finished_choices
        return self.is_suspect and self.ending is None and progress == self.progress_at_claim

    @property
    def least_tokens(self) -> int:
        return room.least_tokens(self)

    def usage(self, capacity: Capacity) -> tuple[int, int]:
        return room.share_of(self, capacity)
