"""A job: everything that a worker needs to produce the same output on every attempt."""

import json
import re
import secrets
import time
from enum import StrEnum

import msgspec

from tokenmill.params import PoolingParams, SamplingParams

POOLING_VERSION = FORMAT_VERSION = 2
"""The format that a job needs if it pools, and the newest that this release reads."""
DEFAULT_TENANT = "default"

_JOB_ID = re.compile(r"job_[0-9a-f]{14}([0-9a-f]{8})[0-9a-f]{24}")


class Lane(StrEnum):
    """Queues of one model, most urgent first."""

    INTERACTIVE = "interactive"
    """A client is waiting on an open connection."""
    BACKGROUND = "background"
    """Submitted now and collected later."""
    BATCH = "batch"
    """Bulk work."""

    @property
    def priority(self) -> int:
        """Lower runs first."""
        return list(Lane).index(self)


class Status(StrEnum):
    QUEUED = "queued"
    """Waiting for a worker: its first, or the next after an interruption."""
    IN_PROGRESS = "in_progress"
    """A worker holds its lease."""
    COMPLETED = "completed"
    """Every choice has finished."""
    FAILED = "failed"
    """It raised an error, or used up its attempts."""
    CANCELLED = "cancelled"
    """Its client cancelled it or hung up."""
    EXPIRED = "expired"
    """Its deadline passed."""

    @property
    def is_final(self) -> bool:
        return self not in (Status.QUEUED, Status.IN_PROGRESS)


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """Choice `i` continues prompt `i // params.n`."""

    id: str
    prompts: list[list[int]]
    params: SamplingParams
    model: str = ""
    fingerprint: str = ""
    """Of the configuration and tokenizer that made the prompts."""
    lane: Lane = Lane.INTERACTIVE
    tenant: str = DEFAULT_TENANT
    cache_salt: str = ""
    """Jobs share cached prefixes only when both their tenant and their salt are equal."""
    created_at: float = 0.0
    traceparent: str = ""
    """The W3C trace context that the worker's spans continue."""
    version: int = 1
    """The lowest format that can express the job. Only a worker that reads it gets the job."""
    pooling: PoolingParams | None = None
    """With this, a choice's output is a vector and no tokens."""

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.params.n

    @property
    def cache_scope(self) -> bytes:
        """Equal for just those jobs that may share cached prefixes."""
        return json.dumps([self.tenant, self.cache_salt]).encode()


class Announcement(msgspec.Struct, frozen=True):
    """The words for the webhook event of a job's ending. Its type is `<kind>.<outcome>`."""

    kind: str
    id_prefix: str = "job_"
    """Takes the place of `job_` in the id that the event names."""
    outcomes: dict[str, str] = {}
    """Other words for a status, and for `cut_short`: completed, but at a length limit."""


def new_job_id(pool: str) -> str:
    """An unguessable id that sorts by time and names its pool."""
    return f"job_{time.time_ns() // 1000:014x}{pool}{secrets.token_hex(12)}"


def pool_of(job_id: str) -> str | None:
    """None for text that is no job id, which therefore never becomes part of a key."""
    match = _JOB_ID.fullmatch(job_id)
    return match[1] if match else None
