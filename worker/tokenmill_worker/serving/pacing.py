"""When a job's events go to the store, and how many of them at once.

A token that nobody has seen need not be stored yet, since a lost one is generated again. The store
pays for each write and hardly for each token, so tokens that can wait are written together.
"""

from collections.abc import Iterable
from enum import IntEnum, auto

from tokenmill.broker.consumer import Write
from tokenmill.jobs import Lane
from tokenmill_worker.serving.leases import JobLease, LeaseState

_WRITE_BYTES = 48 * 1024
"""Of one job. A single event may be larger."""
_EXCHANGE_BYTES = 1024 * 1024
_WINDOW_SECONDS_A_JOB, _LONGEST_WINDOW_SECONDS = 0.001, 0.125


class Urgency(IntEnum):
    HEARTBEAT = auto()
    """It can wait for the next heartbeat, which writes every job."""
    WINDOW = auto()
    """A stream listens, so it is written when the present window ends."""
    NEXT = auto()
    """It goes with the next exchange, and waits no longer than a window for that."""
    SOON = auto()
    """The same, but it waits only for a part of the streams' window."""
    NOW = auto()


def urgency_of(lease: JobLease) -> Urgency:
    if lease.unconfirmed_bytes >= _WRITE_BYTES or lease.withheld or lease.has_news:
        return Urgency.NOW
    if lease.state is LeaseState.STOPPED or (lease.owes_first_token and lease.is_heard):
        return Urgency.NOW
    if lease.ending:
        is_awaited = lease.is_heard or lease.job.lane is Lane.INTERACTIVE
        return Urgency.SOON if is_awaited else Urgency.NEXT
    if not lease.unconfirmed:
        return Urgency.HEARTBEAT
    if lease.logged < lease.retraces_until:
        return Urgency.NOW
    if lease.owes_first_token:  # which clears its strikes, whoever listens
        return Urgency.NEXT
    return Urgency.WINDOW if lease.is_heard else Urgency.HEARTBEAT


def window_seconds(num_jobs: int) -> float:
    """Shorter than a step for a few streams, whose tokens are therefore written as they come."""
    return min(num_jobs * _WINDOW_SECONDS_A_JOB, _LONGEST_WINDOW_SECONDS)


def bounded_writes(leases: Iterable[JobLease], *, may_be_brief: bool) -> list[Write]:
    """One for each lease, in order. Those with the most to write are cut short first."""
    writes: dict[JobLease, Write | None] = dict.fromkeys(leases)
    room = _EXCHANGE_BYTES
    for lease in sorted(writes, key=lambda lease: lease.unconfirmed_bytes):
        write = writes[lease] = lease.to_write(min(room, _WRITE_BYTES))
        is_plain = lease.has_progressed and urgency_of(lease) is Urgency.WINDOW
        write.is_brief = may_be_brief and is_plain and bool(write.mark) and not write.cached_tokens
        room -= lease.cost_of(write.events)
    return list(filter(None, writes.values()))
