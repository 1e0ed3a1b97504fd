"""What the queue is told about a new job."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from tokenmill.broker.footprint import Footprint
from tokenmill.broker.log import LOG_FORMAT
from tokenmill.broker.matching import context_needed, features_needed
from tokenmill.broker.prefixes import Prefix
from tokenmill.jobs import Announcement, Job

_COUNTS = (
    *("attempts", "strikes", "failovers"),
    *("length", "generated_tokens", "finished_choices", "needed_at"),
)


class Quota(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a tenant may have in one pool. None is no limit."""

    jobs: int | None = None
    """Unfinished at one time."""
    tokens: int | None = None
    """In any minute. A prompt counts when it is submitted, and output as it is logged."""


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
    is_streamed: bool = False
    """A stream is about to listen. One that comes later says so itself."""
    prefixes: Sequence[Prefix] = ()
    """By which it is sent to a worker that has its prompt's start cached."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """The client's own labels."""


def describe(job: Job, terms: Terms, exact_fingerprint: str) -> bytes:
    """As admission.lua reads it."""
    place = {
        "lane": job.lane,
        "tenant": job.tenant,
        "fingerprint": job.fingerprint,
        "affinity": ";".join([exact_fingerprint, *features_needed(job)]),
    }
    fields = place | _needs(job) | _keeping(terms) | dict.fromkeys(_COUNTS, 0) | {"mark": ""}
    described = place | {
        "id": job.id,
        "prompt_tokens": sum(map(len, job.prompts)),
        "quota": terms.quota,
        "listed": terms.listed,
        "max_queued": terms.max_queued,
        "deadline_ms": math.ceil(terms.deadline_seconds * 1000),
        "prefixes": terms.prefixes,
        "fields": [str(word) for pair in fields.items() for word in pair],
    }
    return msgspec.json.encode(described)


def _needs(job: Job) -> dict[str, object]:
    footprint = Footprint.of(job)
    return {
        "version": job.version,
        "context_tokens": context_needed(job),
        "choices": job.num_choices,
        "prompt_tokens": sum(map(len, job.prompts)),
        "least_tokens": footprint.least_tokens,
        "needed_tokens": footprint.least_tokens,
        "most_tokens": footprint.most_tokens,
        "prepaid_tokens": footprint.most_tokens - sum(map(len, job.prompts)),
    }


def _keeping(terms: Terms) -> dict[str, object]:
    fields: dict[str, object] = {
        "url": terms.url,
        "stored": int(terms.stored),
        "idempotency_key": terms.idempotency_key,
        "log_format": LOG_FORMAT,
        "max_attempts": terms.max_attempts,
        "retention_ms": math.ceil(terms.retention_seconds * 1000),
    }
    if not terms.is_streamed:
        fields["unheard"] = 1
    if terms.metadata:
        fields["metadata"] = msgspec.json.encode(terms.metadata).decode()
    if terms.ended_record:
        fields["ended_record"] = msgspec.json.encode(terms.ended_record).decode()
    if isinstance(announced := terms.announced_as, Announcement):
        fields["announcement"] = msgspec.json.encode(announced).decode()
        announced = announced.kind
    return fields | {"announced_as": announced} if announced else fields
