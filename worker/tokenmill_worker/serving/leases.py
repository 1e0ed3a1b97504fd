"""A job that a worker holds: how far it has come, and what it still owes the log."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from itertools import accumulate, takewhile

import msgspec

from tokenmill.broker.consumer import Write
from tokenmill.broker.footprint import Footprint
from tokenmill.broker.log import mark_after
from tokenmill.broker.matching import context_needed
from tokenmill.events import Ended, Event, Finished, Pooled, Prefilled, Token, encode_event
from tokenmill.jobs import Job, pool_of

# What an entry costs the store beside its events, as a number of bytes that cost the same.
_ENTRY_BYTES = 256
_FINISHES = ('["f"', '["v"')  # how the events begin that finish a choice


class LeaseState(IntEnum):
    """A lease may skip states, but never goes back."""

    ISOLATED = auto()
    """Its job is on its last attempt, and no other starts until it logs a token."""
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
    """Events that the store has confirmed."""
    unconfirmed: list[str] = field(default_factory=list)
    ending: Ended | None = None
    generated_tokens: int = 0
    finished_choices: int = 0
    cached_tokens: int = 0
    """Of the prompt that was read last."""
    is_cut_short: bool = False
    """A choice has run into its length limit."""
    weights: str = field(default="", init=False)
    """This worker's, to be named in the log unless they are the last that it names."""
    max_model_len: int | None = field(default=None, init=False)
    """This worker's."""
    shared_tokens: int = field(default=0, init=False)
    """Of its KV cache, what other running jobs hold too."""
    has_progressed: bool = field(default=False, init=False)
    """It has logged a token or finished a choice in this tenure."""
    fault: Ended | None = field(default=None, init=False)
    """A failure that may be the worker's, and so is not yet the job's ending."""
    is_out_of_faults: bool = field(default=False, init=False)
    """As its claim says."""
    lacks: Sequence[str] = field(default=(), init=False)
    """The features for want of which the worker declines the job."""
    withheld: list[Event] = field(default_factory=list, init=False)
    """From the token that fills this worker's context on. A larger worker would not end the choice
    there, so these are logged only once the store has said that there is none."""
    shard: str = field(default="", init=False)
    mark: bytes | None = field(default=None, init=False)
    """After the confirmed events. None if the log must have an entry for each event."""
    unconfirmed_bytes: int = field(default=0, init=False)
    is_heard: bool = field(default=True, init=False)
    """A stream listens to the job, as of its last write."""
    has_news: bool = field(default=False, init=False)
    """The store has asked for a write, whose reply says what has become of the job."""
    owes_first_token: bool = field(default=False, init=False)
    """It has progressed, and the store does not know that yet."""
    retraces_until: int = field(default=0, init=False)
    """Up to this length of its log, the job may be repeating what its last worker did not log."""
    _logged_counts: tuple[int, int] = field(default=(0, 0), init=False)  # tokens and finishes
    _cached_sum: int = field(default=0, init=False)
    _unconfirmed_sums: dict[int, int] = field(default_factory=dict, init=False)  # by log length
    _named_weights: str = field(default="", init=False)
    _output_lengths: dict[int, int] = field(default_factory=dict, init=False)  # of open choices
    _first_context: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self._first_context = context_needed(self.job)
        self.shard = pool_of(self.job.id) or ""

    def advance(self, state: LeaseState) -> None:
        """Does nothing to a lease that is already further on."""
        self.state = max(self.state, state)

    def replay(self, log: Sequence[Event]) -> None:
        for event in log:
            self._count(event)
        self.logged = len(log)
        self._logged_counts = (self.generated_tokens, self.finished_choices)
        # A worker of release 1 has not told the store.
        self._unconfirmed_sums = {self.logged: self._cached_sum} if self._cached_sum else {}

    def record(self, event: Event) -> None:
        if self.withheld or (type(event) is Token and self._is_cut_off_by(event)):
            self.withheld.append(event)
        else:
            self._log(event)

    def to_write(self, max_bytes: float = math.inf) -> Write:
        """With the events that `max_bytes` holds, and at least one if that is above 0."""
        events = self.unconfirmed[: self._num_events_in(max_bytes)]
        write = Write(
            self.job.id,
            self.token,
            self.logged,
            events,
            self.generated_tokens,
            self.finished_choices,
            needed_tokens=self.needed_tokens,
            context_tokens=self.context_tokens,
            is_partial=len(events) < len(self.unconfirmed),
        )
        for length, cached_sum in self._unconfirmed_sums.items():
            if length <= self.logged + len(events):
                write.cached_tokens = cached_sum
        if events and self.mark is not None:
            write.mark = mark_after(self.mark, map(str.encode, events)).decode()
        if write.is_partial:
            tokens, finishes = self._logged_counts
            write.generated_tokens = tokens + sum(each.startswith('["t"') for each in events)
            write.finished_choices = finishes + sum(each.startswith(_FINISHES) for each in events)
            return write
        if ending := self.ending:
            write.ending = (ending.status, ending.code, ending.message)
        write.hands_back = self.state is LeaseState.STOPPED
        write.is_cut_short, write.lacks = self.is_cut_short, self.lacks
        write.cause = "fault" if self.fault else "outgrown" if self.withheld else None
        return write

    def cost_of(self, events: Sequence[str]) -> int:
        """In bytes, about."""
        return sum(map(len, events)) + (_ENTRY_BYTES * len(events) if self.mark is None else 0)

    def log_withheld(self) -> None:
        events, self.withheld = self.withheld, []
        for event in events:
            self._log(event)

    def confirm(self, write: Write) -> None:
        self.logged += len(write.events)
        del self.unconfirmed[: len(write.events)]
        self.unconfirmed_bytes -= self.cost_of(write.events)
        if write.cached_tokens:
            sums = self._unconfirmed_sums.items()
            self._unconfirmed_sums = {length: it for length, it in sums if it > write.cached_tokens}
        if write.mark:
            self.mark = write.mark.encode()
        counts = (write.generated_tokens, write.finished_choices)
        if write.events and counts != self._logged_counts:
            self._logged_counts, self.owes_first_token = counts, False

    @property
    def takes_room(self) -> bool:
        return self.state <= LeaseState.RUNNING

    @property
    def is_last_try(self) -> bool:
        """Whether a fault would now end the job, on a worker that is sound."""
        return self.state is LeaseState.ISOLATED or (self.is_out_of_faults and self.takes_room)

    @property
    def needed_tokens(self) -> int:
        """The KV cache that one of its choices needs by now, on a worker that has none of it."""
        grown = min(self.generated_tokens // self.job.num_choices, self.footprint.growth_tokens)
        return self.footprint.least_tokens + grown

    @property
    def longest_sequence(self) -> int:
        """The tokens of the longest choice that has begun and not finished, with its prompt's."""
        prompts, n, outputs = self.job.prompts, self.job.params.n, self._output_lengths.items()
        return max((len(prompts[choice // n]) + count for choice, count in outputs), default=0)

    @property
    def context_tokens(self) -> int:
        """The shortest context in which every choice can go on."""
        return max(self._first_context, self.longest_sequence + 1)

    def _num_events_in(self, max_bytes: float) -> int:
        if self.unconfirmed_bytes <= max_bytes:
            return len(self.unconfirmed)
        totals = accumulate(self.cost_of([event]) for event in self.unconfirmed)
        return max(sum(1 for _ in takewhile(lambda it: it <= max_bytes, totals)), max_bytes > 0)

    def _is_cut_off_by(self, token: Token) -> bool:
        params, count = self.job.params, self._output_lengths.get(token.choice, 0) + 1
        length = len(self.job.prompts[token.choice // params.n]) + count
        return length == self.max_model_len and count < params.max_tokens

    def _log(self, event: Event) -> None:
        if isinstance(event, Ended):
            self.ending = event
            self.advance(LeaseState.ENDED)
            return
        if self.weights and self.weights != self._named_weights and not isinstance(event, Finished):
            event = msgspec.structs.replace(event, weights=self.weights)
        self._count(event)
        self.unconfirmed.append(encode_event(event).decode())
        self.unconfirmed_bytes += self.cost_of(self.unconfirmed[-1:])
        if not self.has_progressed and not isinstance(event, Prefilled):
            self.has_progressed = self.owes_first_token = True
            self.advance(LeaseState.RUNNING)

    def _count(self, event: Event) -> None:
        if isinstance(event, Token):
            self.generated_tokens += 1
            self._output_lengths[event.choice] = self._output_lengths.get(event.choice, 0) + 1
            self._named_weights = event.weights or self._named_weights
        elif isinstance(event, Finished):
            self.finished_choices += 1
            self.is_cut_short |= event.reason == "length"
            self._output_lengths.pop(event.choice, None)
            self._count_cached(event.cached_tokens)
        elif isinstance(event, Pooled):
            self.finished_choices += 1
            self._named_weights = event.weights or self._named_weights
        elif isinstance(event, Prefilled):
            self.cached_tokens = event.cached_tokens
            self._named_weights = event.weights or self._named_weights
            self._count_cached(event.cached_tokens)

    def _count_cached(self, tokens: int) -> None:
        """For the event that is about to join the unconfirmed ones."""
        if tokens:
            self._cached_sum += tokens
            self._unconfirmed_sums[self.logged + len(self.unconfirmed) + 1] = self._cached_sum
