"""A worker's side of the queue: one exchange that renews, writes, hands back and claims."""

import asyncio
import math
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

import msgspec

from tokenmill.broker.fleet import WorkerReport
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.log import LogReader
from tokenmill.broker.matching import Abilities, features_offered
from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill.events import Event, decode_event
from tokenmill.jobs import FORMAT_VERSION, Job, Status

T = TypeVar("T")

_RETRY_SECONDS = 0.1


class Write(msgspec.Struct, array_like=True):
    """What a worker has for one job. Sending it twice has the effect of sending it once."""

    job_id: str
    lease: str
    length_before: int
    """The entries of the log that precede `events`."""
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
    """The log, or nothing if it is too long to come with a claim."""
    log_length: int
    priority: int
    """That of its lane, or a more urgent one if its lane was starving."""
    is_suspect: bool
    """On its last attempt: the worker starts nothing else until it has logged a token."""
    failed_over: bool
    """Its last worker was lost."""
    is_out_of_faults: bool = False
    """It has had all the faults that it may, so the next is its own if the worker is sound."""

    def read(self) -> tuple[Job, list[Event]]:
        """The job and its log so far. Raises ValueError for what this release cannot read."""
        job = msgspec.json.decode(self.record, type=Job)
        if job.version > FORMAT_VERSION:
            raise ValueError(f"its format version is {job.version}, above {FORMAT_VERSION}")
        return job, [decode_event(entry) for entry in self.entries]


@dataclass(frozen=True, slots=True)
class ExchangeResult:
    gone: list[str]
    """Jobs that the worker no longer holds: ended, cancelled, or taken over. Precedes `claims`."""
    claims: list[Claim]
    next_expiry_seconds: float
    """When some worker's leases run out, unless it renews them."""
    has_left: bool = False
    """The worker is out of the fleet, and no job is left to it."""


class Consumer:
    """One worker process in one pool."""

    def __init__(
        self,
        store: Store,
        pool: str,
        *,
        worker_id: str,
        fingerprint: str,
        weights: str,
        lease_seconds: float,
        capacity: Room,
        abilities: Abilities | None = None,
    ) -> None:
        """`fingerprint` is the exact one. By default the worker takes all that fits `capacity`."""
        self._store = store
        self._pool = pool
        self._lease_seconds = lease_seconds
        self.wake_channel = pool_key(pool, Kind.WAKE, worker_id)
        self.weights = weights
        self.abilities = abilities or Abilities(
            fingerprint=fingerprint, max_model_len=capacity.tokens, features=features_offered(None)
        )
        identity = {
            "id": worker_id,
            "fingerprint": fingerprint,
            "weights": weights,
            "abilities": self.abilities,
        }
        self._constants = {
            "identity": msgspec.Raw(msgspec.json.encode(identity)),
            "lease_ms": math.ceil(lease_seconds * 1000),
            "capacity": capacity,
        }

    async def exchange(
        self,
        writes: Sequence[Write],
        room: Sequence[Room],
        *,
        report: WorkerReport | None = None,
        reconcile: bool = False,
        leaving: bool = False,
        draining: bool = False,
        finishing: bool = False,
        lost: bool = False,
    ) -> ExchangeResult:
        """Renews all of this worker's leases. `room` has an entry for each lane.

        With `reconcile`, its jobs that are missing from `writes` go back to the queue. With
        `leaving`, all of them do. Neither costs a job an attempt, unless the worker leaves as
        `lost`, which is the same as if its leases had run out.

        A worker that is `draining` keeps and claims only the jobs that the others cannot continue
        for their weights, and is out of the fleet once it has none. It says that it is
        `finishing` after a first such exchange has left it with some.
        """
        if report:
            report = msgspec.structs.replace(
                report,
                abilities=self.abilities,
                is_draining=draining,
                lease_seconds=self._lease_seconds,
            )
        # Random, because a counter repeats when the store loses its last writes.
        lease = secrets.token_hex(8)
        request = self._constants | {
            "writes": writes,
            "room": room,
            "new_lease": lease,
            "report": msgspec.json.encode(report).decode() if report else "",
            "reconcile": reconcile,
            "leaving": leaving,
            "lost": lost,
            "draining": draining,
            "finishing": finishing,
            "reap": self._store.settled,
        }
        gone, claims, next_expiry_ms, has_left = await self._store.run(
            "exchange", self._pool, msgspec.json.encode(request)
        )
        return ExchangeResult(
            [job_id.decode() for job_id in gone],
            [
                Claim(id_.decode(), lease, record, log, length, priority, *map(bool, flags))
                for id_, record, log, length, priority, *flags in claims
            ],
            next_expiry_ms / 1000,
            bool(has_left),
        )

    async def read_log(self, job_id: str) -> list[Event]:
        """A whole log, page by page. Waits out an outage."""
        reader, log = LogReader(self._store, self._pool, job_id), []
        while reader.has_more:
            log += await _patiently(reader.read_page)
        return log

    async def begin_last_attempt(self, job_id: str, lease: str) -> None:
        """Says that every other job on the worker is known to be sound. Waits out an outage."""
        await _patiently(partial(self._store.run, "begin_last_attempt", self._pool, job_id, lease))


async def _patiently(call: Callable[[], Awaitable[T]]) -> T:
    while True:
        with suppress(StoreUnavailable):
            return await call()
        await asyncio.sleep(_RETRY_SECONDS)
