"""A worker's side of the queue: one exchange that renews, writes, hands back and claims."""

import asyncio
import copy
import math
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Self, TypeVar

import msgspec

from tokenmill.broker.exchange_records import Claim as Claim
from tokenmill.broker.exchange_records import ExchangeResult as ExchangeResult
from tokenmill.broker.exchange_records import Room as Room
from tokenmill.broker.exchange_records import Survey as Survey
from tokenmill.broker.exchange_records import Waiting as Waiting
from tokenmill.broker.exchange_records import Write as Write
from tokenmill.broker.fleet import WorkerReport
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.log import LogReader, events_in
from tokenmill.broker.matching import Abilities, features_offered
from tokenmill.broker.shards import shard_of
from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill.events import Event, Prefilled, Token

T = TypeVar("T")

_RETRY_SECONDS = 0.1
_RARE = ("ending", "hands_back", "is_cut_short", "cause", "lacks", "is_partial", "cached_tokens")


class Consumer:
    """One worker process in one shard. It reads the logs of any shard of the model."""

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
        self._first_shard = self.shard = pool
        self._worker_id = worker_id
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

    def in_shard(self, shard: str) -> Self:
        """The same worker in another shard of its model."""
        other = copy.copy(self)
        other.shard, other.wake_channel = shard, pool_key(shard, Kind.WAKE, self._worker_id)
        return other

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
        may_claim: bool = True,
        peeks: bool = False,
        was_woken: bool = False,
        passed_over_by: int | None = None,
        reluctance: float = 0.0,
    ) -> ExchangeResult:
        """Renews all of this worker's leases. `room` has an entry for each lane.

        With `reconcile`, its jobs that are missing from `writes` go back to the queue. With
        `leaving`, all of them do. Neither costs a job an attempt, unless the worker leaves as
        `lost`, which is the same as if its leases had run out.

        A worker that is `draining` keeps and claims only the jobs that the others cannot continue
        for their weights, and is out of the fleet once it has none. It says that it is
        `finishing` after a first such exchange has left it with some.

        A worker that `peeks` is told what it leaves waiting. When the store chooses a worker to
        wake, this one counts as having `reluctance` fewer free places. One that `was_woken` passes
        that on if it leaves a job. A lane that has starved for the worker's claims in other shards
        gets a job in at the priority that it was `passed_over_by`.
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
            "writes": list(map(_describe, writes)),
            "room": room,
            "new_lease": lease,
            "report": msgspec.json.encode(report).decode() if report else "",
            "reconcile": reconcile,
            "leaving": leaving,
            "lost": lost,
            "draining": draining,
            "finishing": finishing,
            "may_claim": may_claim,
            "peeks": peeks,
            "reluctance": reluctance,
            "was_woken": was_woken,
            "passed_over_by": passed_over_by is not None and passed_over_by + 1,
            "reap": self._store.is_settled(self.shard),
        }
        events = ("\n".join(write.events) for write in writes)
        reply = await self._store.run("exchange", self.shard, msgspec.json.encode(request), *events)
        gone, claims, next_expiry_ms, has_left, is_full, unheard, waiting, survey = reply
        return ExchangeResult(
            [job_id.decode() for job_id in gone],
            [_read_claim(lease, *fields) for fields in claims],
            next_expiry_ms / 1000,
            bool(has_left),
            bool(is_full),
            {job_id.decode() for job_id in unheard},
            Waiting(waiting[0], waiting[1] / 1000, waiting[2].decode()) if waiting else None,
            _read_survey(*survey) if survey else None,
        )

    async def read_log(self, job_id: str, *, with_logprobs: bool = True) -> list[Event]:
        """A whole log, page by page. Waits out an outage."""
        reader = LogReader(self._store, shard_of(self._first_shard, job_id), job_id)
        log: list[Event] = []
        while reader.has_more:
            page = await _patiently(reader.read_page)
            log += page if with_logprobs else map(_without_logprobs, page)
        return log

    async def begin_last_attempt(self, job_id: str, lease: str) -> None:
        """Says that every other job on the worker is known to be sound. Waits out an outage."""
        shard = shard_of(self._first_shard, job_id)
        await _patiently(partial(self._store.run, "begin_last_attempt", shard, job_id, lease))


def _describe(write: Write) -> list[object]:
    """As writes.lua reads it. What few writes have comes last, and only in those."""
    fields: list[object] = [
        write.job_id,
        write.lease,
        str(write.length_before),
        str(write.length_before + len(write.events)),
        write.mark,
        str(write.generated_tokens),
        str(write.finished_choices),
    ]
    if write.is_brief:
        return fields
    fields += (it is not None and str(it) for it in (write.needed_tokens, write.context_tokens))
    if write.ending or write.hands_back or write.cause or write.is_partial or write.cached_tokens:
        fields.append({name: it for name in _RARE if (it := getattr(write, name)) is not None})
    return fields


def _read_survey(jobs: int, workers: int, shards: list[bytes], is_dismissed: int) -> Survey:
    return Survey(jobs, workers, [each.decode() for each in shards], bool(is_dismissed))


def _read_claim(
    lease: str,
    job_id: bytes,
    record: bytes,
    entries: list[bytes],
    length: int,
    priority: int,
    mark: bytes | None,
    *flags: int,
) -> Claim:
    is_suspect, failed_over, is_out_of_faults, is_heard = map(bool, flags)
    log = (events_in(entries), length)
    tries = (is_suspect, failed_over, is_out_of_faults)
    return Claim(job_id.decode(), lease, record, *log, priority, *tries, is_heard, mark)


def _without_logprobs(event: Event) -> Event:
    has_logprobs = isinstance(event, Token | Prefilled) and event.logprobs
    return msgspec.structs.replace(event, logprobs=None) if has_logprobs else event


async def _patiently(call: Callable[[], Awaitable[T]]) -> T:
    while True:
        with suppress(StoreUnavailable):
            return await call()
        await asyncio.sleep(_RETRY_SECONDS)
