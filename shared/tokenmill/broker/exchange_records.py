"""What a worker and the store tell each other in an exchange."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from tokenmill.events import Event, decode_event
from tokenmill.jobs import FORMAT_VERSION, Job, Status


class Write(msgspec.Struct, array_like=True):
    """What a worker has for one job. Sending it twice has the effect of sending it once."""

    job_id: str
    lease: str
    length_before: int
    """The events of the log that precede `events`."""
    events: list[str]
    """Encoded, so that the script can append them as they are."""
    generated_tokens: int
    """In the whole log, as is `finished_choices`."""
    finished_choices: int
    ending: tuple[Status, str, str] | None = None
    """The status, code and message with which the job ends after these events."""
    hands_back: bool = False
    """Whether the job goes back to the queue after these events."""
    needed_tokens: int | None = None
    """The room that the next worker must have free to claim the job."""
    is_cut_short: bool | None = None
    """Whether a choice has run into its length limit, which a webhook may tell."""
    context_tokens: int | None = None
    """The shortest context in which the job can go on."""
    cause: Literal["fault", "outgrown"] | None = None
    """A `fault` gives a job that is handed back a strike, and sends it to another worker. A job
    that has `outgrown` this worker is handed back if a larger one can run it, and else stays."""
    lacks: Sequence[str] = ()
    """The features for want of which the job is handed back."""
    mark: str = ""
    """The log's mark after `events`, which then make one entry. Without it, each makes its own."""
    is_partial: bool = False
    """More events wait for the next write."""
    is_brief: bool = False
    """It only adds an entry for a stream that has had its first token. Not with `reconcile`."""
    cached_tokens: int | None = None
    """In the whole log after `events`, unless the store knows that. Never in a brief write."""


class Room(msgspec.Struct):
    """What a worker has free for one lane, counting what less urgent jobs would give up."""

    sequences: int
    tokens: int
    in_use: bool = False
    """Whether the worker runs a job of this lane."""
    overbooked_tokens: int = 0
    """Of `tokens`, what more urgent jobs may take beyond their shares. A suspect does not count
    on it, since the worker claims nothing for as long as a suspect waits in its engine."""


@dataclass(frozen=True, slots=True)
class Claim:
    job_id: str
    lease: str
    record: bytes
    entries: list[bytes]
    """The log's events, or nothing if it is too long to come with a claim."""
    log_length: int
    priority: int
    """That of its lane, or a more urgent one if its lane was starving."""
    is_suspect: bool
    """On its last attempt: the worker starts nothing else until it has logged a token."""
    failed_over: bool
    """Its last worker was lost."""
    is_out_of_faults: bool = False
    """It has had all the faults that it may, so the next is its own if the worker is sound."""
    is_heard: bool = True
    """A stream listens to it."""
    mark: bytes | None = None
    """That of its log, or None if the log must have an entry for each event."""

    def read(self) -> tuple[Job, list[Event]]:
        """The job and its log so far. Raises ValueError for what this release cannot read."""
        job = msgspec.json.decode(self.record, type=Job)
        if job.version > FORMAT_VERSION:
            raise ValueError(f"its format version is {job.version}, above {FORMAT_VERSION}")
        return job, [decode_event(entry) for entry in self.entries]


class Waiting(NamedTuple):
    """The most urgent lane of a shard in which a job waits that the worker could run."""

    priority: int
    seconds: float
    """The longest wait in that lane."""
    tenant: str = ""
    """Of the job that is next there."""


class Survey(NamedTuple):
    """What a heartbeat learns about the shard as a whole."""

    interactive_jobs: int
    """That are running."""
    workers: int
    shards: list[str]
    """The model's others, from its first."""
    is_dismissed: bool = False
    """An admin has asked this worker to leave."""


@dataclass(frozen=True, slots=True)
class ExchangeResult:
    gone: list[str]
    """Jobs that the worker no longer holds: ended, cancelled, or taken over. Precedes `claims`."""
    claims: list[Claim]
    next_expiry_seconds: float
    """When some worker's leases run out, unless it renews them."""
    has_left: bool = False
    """The worker is out of the fleet, and no job is left to it."""
    is_full: bool = False
    """The store now takes the worker to have no room."""
    unheard: Collection[str] = ()
    """Of the jobs that were written, those to which no stream listens."""
    waiting: Waiting | None = None
    survey: Survey | None = None
