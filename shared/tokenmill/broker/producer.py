"""The front end's side of the queue: submit, look up, list and cancel. All are safe to repeat."""

import asyncio
import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec

from tokenmill.broker.endings import log_ending
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.log import LogReader, events_in
from tokenmill.broker.shards import by_shard, shard_of
from tokenmill.broker.store import Store
from tokenmill.broker.terms import Quota as Quota
from tokenmill.broker.terms import Terms as Terms
from tokenmill.broker.terms import describe
from tokenmill.events import Event, decode_event
from tokenmill.jobs import Job, Lane, Status, pool_of

_SWEEP_LIMIT = 256
# A script holds up every other client, so many jobs go in several.
_JOBS_PER_SCRIPT, _BYTES_PER_SCRIPT = 64, 2**20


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
    metadata: str = ""
    """As JSON, if it has any."""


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
    """For one model. A job is in the shard that its id names."""

    def __init__(
        self, store: Store, pool: str, exact_fingerprints: Mapping[str, str] | None = None
    ) -> None:
        """`exact_fingerprints` has, for a job's fingerprint, the one that release 1 goes by."""
        self._store = store
        self._exact_fingerprints = exact_fingerprints or {}
        self.pool = pool
        self.shards = [pool]
        """Those that listings and quotas cover."""
        self.shards_away: set[str] = set()
        """Whose jobs do not count against a quota, so that the others can go on."""

    def beside(self, job_id: str) -> Self:
        """For the shards other than this job's."""
        others = copy.copy(self)
        others.shards = [shard for shard in self.shards if shard != self._shard(job_id)]
        return others

    async def submit(self, job: Job, terms: Terms) -> bool:
        """False if a job of this id exists already. Raises Refused past a limit."""
        arguments = self._arguments(job, terms)
        outcome, wait_seconds = await self._store.run("submit", self._shard(job.id), *arguments)
        if outcome not in (b"created", b"exists"):
            raise Refused(outcome.decode(), wait_seconds)
        return bool(outcome == b"created")

    async def submit_many(self, jobs: Sequence[tuple[Job, Terms]]) -> None:
        """Passes over a job that exists or that a limit keeps out, which `collect` then tells."""
        by_id = {job.id: (job, terms) for job, terms in jobs}
        for shard, job_ids in by_shard(self.pool, by_id).items():
            arguments: list[bytes] = []
            for job_id in job_ids:
                arguments += self._arguments(*by_id[job_id])
                is_full = sum(map(len, arguments)) >= _BYTES_PER_SCRIPT
                if is_full or len(arguments) == 3 * _JOBS_PER_SCRIPT or job_id == job_ids[-1]:
                    await self._store.run("submit_many", shard, *arguments)
                    arguments = []

    async def collect(self, job_ids: Sequence[str], max_bytes: int) -> Collection:
        """Reads those that have ended, whole, and stops once it has `max_bytes` of them."""
        groups = by_shard(self.pool, job_ids)
        ended, unknown, is_partial = [], [], False
        for shard, its_ids in groups.items():
            found = await self._store.run("collect", shard, -(-max_bytes // len(groups)), *its_ids)
            ended += found[0]
            unknown += found[1]
            is_partial |= found[2]
        return Collection(
            [await self._ended_job(*each) for each in ended],
            [job_id.decode() for job_id in unknown],
            bool(is_partial),
        )

    async def _ended_job(self, record: bytes, view: bytes, entries: list[bytes]) -> EndedJob:
        ended = _with_short_log(record, view, entries)
        if not entries:
            reader = LogReader(self._store, self._shard(ended.job.id), ended.job.id)
            while reader.has_more:
                ended.events.extend(await reader.read_page())
        return ended

    async def discard(self, job_ids: Sequence[str]) -> None:
        """Deletes unlisted jobs, ended or not, and leaves nothing for the sweep."""
        for shard, ids in by_shard(self.pool, job_ids).items():
            for start in range(0, len(ids), _JOBS_PER_SCRIPT):
                await self._store.run("discard", shard, *ids[start : start + _JOBS_PER_SCRIPT])

    async def quota_used(self, tenant: str) -> tuple[int, int]:
        """A tenant's unfinished jobs, and its tokens of the last minute."""
        use = await self.read_quota(tenant)
        return use.jobs, use.tokens

    async def read_quota(self, tenant: str) -> QuotaUse:
        shards = (shard for shard in self.shards if shard not in self.shards_away)
        reads = (self._store.run("read_quota", shard, tenant) for shard in shards)
        jobs, tokens, seconds = zip((0, 0, 0), *await asyncio.gather(*reads), strict=True)
        return QuotaUse(sum(jobs), sum(tokens), max(seconds))

    async def state(self, job_id: str) -> JobState | None:
        values = await self._store.command("HMGET", self._job_key(job_id), *_STATE_FIELDS)
        return _state_of(job_id, values)

    async def result(self, job_id: str) -> tuple[JobState | None, EndedJob | None]:
        """Its state, and the job itself if it has completed. A long log is left out."""
        shard = self._shard(job_id)
        values, *completed = await self._store.run("read_result", shard, job_id, *_STATE_FIELDS)
        return _state_of(job_id, values), _with_short_log(*completed) if completed else None

    async def load(self, job_id: str) -> tuple[str, Job, bytes] | None:
        """A job as it was submitted: its URL, its record and its view."""
        key = self._job_key(job_id)
        url, record, view = await self._store.command("HMGET", key, "url", "record", "view")
        return (url.decode(), msgspec.json.decode(record, type=Job), view) if record else None

    async def list_ids(self, tenant: str, *, before: str | None, limit: int) -> list[str]:
        """Newest first. An id may belong to a job whose retention has just ended."""
        words = (f"({before}" if before else "+", "-", "LIMIT", 0, limit)
        listings = (pool_key(shard, Kind.LISTING, tenant) for shard in self.shards)
        reads = (self._store.command("ZREVRANGEBYLEX", listing, *words) for listing in listings)
        ids = (job_id.decode() for page in await asyncio.gather(*reads) for job_id in page)
        return sorted(ids, reverse=True)[:limit]

    async def cancel(self, job_id: str) -> None:
        """Does nothing to a job that has ended."""
        await self._store.run("cancel", self._shard(job_id), job_id, 0)

    async def delete(self, job_id: str) -> None:
        await self._store.run("cancel", self._shard(job_id), job_id, 1)

    async def sweep(self, shard: str | None = None) -> None:
        """Deals with lost workers, and with jobs that are overdue, unserved or past retention."""
        more, shard = True, shard or self.pool
        while more:
            reap = int(self._store.is_settled(shard))
            more, keys, endings = await self._store.run("sweep", shard, _SWEEP_LIMIT, reap)
            for ending in endings:
                log_ending(ending)
            await asyncio.gather(*(self._store.run_on("forget_key", key, job) for job, key in keys))

    def _arguments(self, job: Job, terms: Terms) -> tuple[bytes, bytes, bytes]:
        if pool_of(job.id) != self._shard(job.id):
            raise ValueError(f"{job.id} does not belong to pool {self.pool}")
        exact_fingerprint = self._exact_fingerprints.get(job.fingerprint) or job.fingerprint
        return describe(job, terms, exact_fingerprint), msgspec.json.encode(job), terms.view

    def _shard(self, job_id: str) -> str:
        return shard_of(self.pool, job_id)

    def _job_key(self, job_id: str) -> str:
        return pool_key(self._shard(job_id), Kind.JOB, job_id)


def _state_of(job_id: str, values: Sequence[bytes | None]) -> JobState | None:
    pairs = zip(_STATE_FIELDS, values, strict=True)
    fields = {name: value.decode() for name, value in pairs if value is not None}
    return msgspec.convert({"id": job_id, **fields}, JobState, strict=False) if fields else None


def _with_short_log(record: bytes, view: bytes, entries: list[bytes]) -> EndedJob:
    events = list(map(decode_event, events_in(entries)))
    return EndedJob(msgspec.json.decode(record, type=Job), view, events)
