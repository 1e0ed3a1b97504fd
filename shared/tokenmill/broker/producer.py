"""The front end's side of the queue: submit, look up, list and cancel. All are safe to repeat."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from tokenmill.broker.footprint import Footprint
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.log import LogReader
from tokenmill.broker.matching import context_needed, features_needed
from tokenmill.broker.store import Store
from tokenmill.events import Event
from tokenmill.jobs import Announcement, Job, Lane, Status, pool_of

_SWEEP_LIMIT = 256
# A script holds up every other client, so many jobs go in several.
_JOBS_PER_SCRIPT = 64


class Quota(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a tenant may have in one pool. None is no limit."""

    jobs: int | None = None
    """Unfinished at one time."""
    tokens: int | None = None
    """In any minute. A prompt counts when it is submitted, and output as it is logged."""


@dataclass(frozen=True, slots=True)
class QuotaUse:
    """What a tenant has in one pool."""

    jobs: int
    tokens: int
    reset_seconds: int
    """Until none of those tokens counts."""


class Refused(Exception):
    """A limit keeps a job out: `queue_full`, `too_many_jobs` or `too_many_tokens`."""

    def __init__(self, reason: str, wait_seconds: int) -> None:
        super().__init__(reason)
        self.reason = reason
        self.wait_seconds = wait_seconds
        """0 if it cannot be known."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    """What the queue is to know about a job, beside what its worker needs."""

    url: str = ""
    view: bytes = b""
    """Opaque here: what the front end needs to render the log."""
    stored: bool = False
    """Whether the Responses API may retrieve it."""
    idempotency_key: str = ""
    """The Redis key to delete along with the job."""
    listed: bool = True
    """Whether it shows among its tenant's jobs."""
    announced_as: Announcement | str | None = None
    """The webhook event that its ending gives, or only that event's kind."""
    max_queued: int = 1_000_000
    quota: Quota = field(default_factory=Quota)
    max_attempts: int = 3
    deadline_seconds: float = 3600
    retention_seconds: float = 3600
    ended_record: Job | None = None
    """Takes the record's place once the job has ended, and so needs no worker any more."""


class JobState(msgspec.Struct, frozen=True, kw_only=True):
    """The small fields of a job's hash. Times are the store's, in milliseconds."""

    id: str
    version: int
    url: str
    stored: bool
    tenant: str
    lane: Lane
    status: Status
    attempts: int
    """0 until a worker claims it, and one more for each worker that was lost."""
    choices: int
    finished_choices: int
    generated_tokens: int
    length: int
    """Of the log."""
    created_ms: int
    deadline_ms: int
    retention_ms: int
    started_ms: int | None = None
    first_token_ms: int | None = None
    ended_ms: int | None = None
    worker: str | None = None
    error_code: str = ""
    error_message: str = ""
    affinity: str = ""


_STATE_FIELDS = [name for name in JobState.__struct_fields__ if name != "id"]


@dataclass(frozen=True, slots=True)
class EndedJob:
    job: Job
    view: bytes
    events: list[Event]


@dataclass(frozen=True, slots=True)
class Collection:
    ended: list[EndedJob]
    unknown_ids: list[str]
    is_partial: bool


class Producer:
    """For one pool."""

    def __init__(
        self, store: Store, pool: str, exact_fingerprints: Mapping[str, str] | None = None
    ) -> None:
        """`exact_fingerprints` has, for a job's fingerprint, the one that release 1 goes by."""
        self._store = store
        self._exact_fingerprints = exact_fingerprints or {}
        self.pool = pool

    async def submit(self, job: Job, terms: Terms) -> bool:
        """False if a job of this id exists already. Raises Refused past a limit."""
        arguments = self._arguments(job, terms)
        outcome, wait_seconds = await self._store.run("submit", self.pool, *arguments)
        if outcome not in (b"created", b"exists"):
            raise Refused(outcome.decode(), wait_seconds)
        return bool(outcome == b"created")

    async def submit_many(self, jobs: Sequence[tuple[Job, Terms]]) -> None:
        """Passes over a job that exists or that a limit keeps out, which `collect` then tells."""
        for start in range(0, len(jobs), _JOBS_PER_SCRIPT):
            chunk = jobs[start : start + _JOBS_PER_SCRIPT]
            arguments = [each for job, terms in chunk for each in self._arguments(job, terms)]
            await self._store.run("submit_many", self.pool, *arguments)

    async def collect(self, job_ids: Sequence[str], max_bytes: int) -> Collection:
        """Reads those that have ended, whole, and stops once it has `max_bytes` of them."""
        ended, unknown, is_partial = await self._store.run(
            "collect", self.pool, max_bytes, *job_ids
        )
        return Collection(
            [await self._ended_job(*each) for each in ended],
            [job_id.decode() for job_id in unknown],
            bool(is_partial),
        )

    async def _ended_job(self, record: bytes, view: bytes, short_log: bytes) -> EndedJob:
        job = msgspec.json.decode(record, type=Job)
        events = msgspec.json.decode(short_log, type=list[Event])
        if not events:
            reader = LogReader(self._store, self.pool, job.id)
            while reader.has_more:
                events += await reader.read_page()
        return EndedJob(job, view, events)

    async def discard(self, job_ids: Sequence[str]) -> None:
        """Deletes unlisted jobs, ended or not, and leaves nothing for the sweep."""
        for start in range(0, len(job_ids), _JOBS_PER_SCRIPT):
            await self._store.run("discard", self.pool, *job_ids[start : start + _JOBS_PER_SCRIPT])

    async def quota_used(self, tenant: str) -> tuple[int, int]:
        """A tenant's unfinished jobs, and its tokens of the last minute."""
        use = await self.read_quota(tenant)
        return use.jobs, use.tokens

    async def read_quota(self, tenant: str) -> QuotaUse:
        return QuotaUse(*await self._store.run("read_quota", self.pool, tenant))

    async def state(self, job_id: str) -> JobState | None:
        values = await self._store.command("HMGET", self._job_key(job_id), *_STATE_FIELDS)
        pairs = zip(_STATE_FIELDS, values, strict=True)
        fields = {name: value.decode() for name, value in pairs if value is not None}
        return msgspec.convert({"id": job_id, **fields}, JobState, strict=False) if fields else None

    async def load(self, job_id: str) -> tuple[str, Job, bytes] | None:
        """A job as it was submitted: its URL, its record and its view."""
        key = self._job_key(job_id)
        url, record, view = await self._store.command("HMGET", key, "url", "record", "view")
        return (url.decode(), msgspec.json.decode(record, type=Job), view) if record else None

    async def list_ids(self, tenant: str, *, before: str | None, limit: int) -> list[str]:
        """Newest first. An id may belong to a job whose retention has just ended."""
        listing = pool_key(self.pool, Kind.LISTING, tenant)
        start = f"({before}" if before else "+"
        ids = await self._store.command("ZREVRANGEBYLEX", listing, start, "-", "LIMIT", 0, limit)
        return [job_id.decode() for job_id in ids]

    async def cancel(self, job_id: str) -> None:
        """Does nothing to a job that has ended."""
        await self._store.run("cancel", self.pool, job_id, 0)

    async def delete(self, job_id: str) -> None:
        await self._store.run("cancel", self.pool, job_id, 1)

    async def sweep(self) -> None:
        """Deals with lost workers, and with jobs that are overdue, unserved or past retention."""
        more = True
        while more:
            reap = int(self._store.settled)
            more, keys = await self._store.run("sweep", self.pool, _SWEEP_LIMIT, reap)
            await asyncio.gather(*(self._store.run_on("forget_key", key, job) for job, key in keys))

    def _arguments(self, job: Job, terms: Terms) -> tuple[bytes, bytes, bytes]:
        if pool_of(job.id) != self.pool:
            raise ValueError(f"{job.id} does not belong to pool {self.pool}")
        footprint = Footprint.of(job)
        exact_fingerprint = self._exact_fingerprints.get(job.fingerprint) or job.fingerprint
        described = {
            "version": job.version,
            "id": job.id,
            "lane": job.lane,
            "tenant": job.tenant,
            "fingerprint": job.fingerprint,
            "affinity": ";".join([exact_fingerprint, *features_needed(job)]),
            "context_tokens": context_needed(job),
            "choices": job.num_choices,
            "least_tokens": footprint.least_tokens,
            "most_tokens": footprint.most_tokens,
            "prompt_tokens": sum(map(len, job.prompts)),
            "quota": terms.quota,
            "url": terms.url,
            "stored": terms.stored,
            "idempotency_key": terms.idempotency_key,
            "listed": terms.listed,
            **_announcing(terms.announced_as),
            "ended_record": terms.ended_record is not None
            and msgspec.json.encode(terms.ended_record).decode(),
            "max_queued": terms.max_queued,
            "max_attempts": terms.max_attempts,
            "deadline_ms": math.ceil(terms.deadline_seconds * 1000),
            "retention_ms": math.ceil(terms.retention_seconds * 1000),
        }
        return msgspec.json.encode(described), msgspec.json.encode(job), terms.view

    def _job_key(self, job_id: str) -> str:
        return pool_key(self.pool, Kind.JOB, job_id)


def _announcing(announced_as: Announcement | str | None) -> dict[str, object]:
    if isinstance(announced_as, Announcement):
        return {"announced_as": announced_as.kind, "announcement": announced_as}
    return {"announced_as": announced_as or False}
