"""The one way from a request's body to a queued job."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tokenmill.broker.idempotency import find_job_id, keep_key, reserve_job_id
from tokenmill.broker.prefixes import prefixes_of
from tokenmill.broker.producer import Refused, Terms
from tokenmill.broker.store import Store, StoreFull, StoreUnavailable
from tokenmill.errors import RequestError
from tokenmill.jobs import POOLING_VERSION, Announcement, Job, Lane, new_job_id
from tokenmill_api.dialects.base import Body, Counting
from tokenmill_api.dialects.generation import Delivery
from tokenmill_api.dialects.registry import DIALECTS
from tokenmill_api.dialects.rendering import for_packed_log
from tokenmill_api.dialects.responses import Place, compact, place_of
from tokenmill_api.jobs.conversations import Conversations, Hold
from tokenmill_api.jobs.history import History, previous_not_found, recall
from tokenmill_api.jobs.idempotency import digest_of, refusing_reuse, stored_key
from tokenmill_api.jobs.metadata import labels_in
from tokenmill_api.jobs.pools import Pool, Pools
from tokenmill_api.jobs.quotas import Quotas
from tokenmill_api.jobs.replies import Reply
from tokenmill_api.prompting.ignored import names_of, refuse

_T = TypeVar("_T")

# Enough that a few slow grammars or long prompts leave threads for everyone else.
_PREPARING_THREADS = 32
_REFUSED_KEY_SECONDS = 1
_RESUBMIT_DELAYS = (0.05, 0.5)
_RESUBMIT_SECONDS = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """The operator's terms for every job."""

    max_queued_jobs: int
    max_attempts: int
    deadline_seconds: float
    retention_seconds: float
    foreground_retention_seconds: float
    quotas: Quotas
    is_strict: bool = False
    """Refuses a request that asks for anything that would be left undone."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Submission:
    url: str
    body: dict[str, Any]
    tenant: str
    lane: Lane | None = None
    """By default, the one that the request asks for."""
    idempotency_key: str | None = None
    deadline_seconds: float | None = None
    traceparent: str = ""
    metadata: Mapping[str, str] | None = None
    """By default, what the body has under that name, as far as it is within the limits."""


class Submitter:
    def __init__(self, store: Store, pools: Pools, policy: Policy) -> None:
        self._store = store
        self._pools = pools
        self._conversations = Conversations(store)
        self.policy = policy
        self._threads = ThreadPoolExecutor(_PREPARING_THREADS, thread_name_prefix="prepare")

    async def submit(self, submission: Submission) -> tuple[Body, Reply]:
        """Nothing is queued unless the whole request is valid."""
        request = await self._in_thread(DIALECTS[submission.url].parse, submission.body)
        if submission.idempotency_key is None:
            reply, terms, history = await self._prepare(submission, request)
            with reply.pool.abandoning_in_outage(reply.job.id):
                return request, await self._store_job(reply, terms, history)
        key = stored_key(submission.tenant, submission.idempotency_key)
        with refusing_reuse():
            return request, await self._submit_once(submission, request, key)

    async def count_tokens(
        self, submission: Submission, counting: Counting
    ) -> tuple[int, Sequence[str]]:
        """Those of the prompt, and the names of what had no effect on it."""
        request = await self._in_thread(counting.request_type.parse, submission.body)
        pool, request, history = await self._look_up(submission, request)
        num_tokens, ignored = await self._in_thread(request.count_tokens, pool.model, history.items)
        if self.policy.is_strict:
            refuse(ignored)
        return num_tokens, names_of(ignored)

    async def _submit_once(self, submission: Submission, request: Body, key: str) -> Reply:
        digest = digest_of(submission.url, submission.body)
        job_id = await find_job_id(self._store, key, digest)
        pool = self._pools.of_job(job_id) if job_id else None
        if job_id and pool and (earlier := await Reply.load(pool, job_id)):
            return earlier
        reply, terms, history = await self._prepare(submission, request, key)
        seconds = terms.deadline_seconds + terms.retention_seconds
        job_id = await reserve_job_id(self._store, key, digest, reply.job.id, seconds)
        try:
            reply = await self._store_job(reply.with_id(job_id), terms, history)
        except (RequestError, StoreFull):
            # The key lapses instead of being deleted, in case an equal request is just getting in.
            await keep_key(self._store, key, _REFUSED_KEY_SECONDS)
            if await reply.pool.producer.state(job_id):
                await keep_key(self._store, key, seconds)
            raise
        await keep_key(self._store, key, seconds)
        return reply

    async def _prepare(
        self, submission: Submission, request: Body, key: str = ""
    ) -> tuple[Reply, Terms, History]:
        pool, request, history = await self._look_up(submission, request)

        def make() -> tuple[Reply, Terms]:
            is_strict = self.policy.is_strict
            reply = make_job("", pool, submission, request, history.items, is_strict=is_strict)
            return reply, self._terms(submission, request, reply, key)

        reply, terms = await self._in_thread(make)
        return reply.with_id(new_job_id(pool.shard_for(terms.prefixes))), terms, history

    async def _look_up(self, submission: Submission, request: Body) -> tuple[Pool, Body, History]:
        pool = self._pools.named(request.delivery().model)
        await pool.look_for_workers()
        return pool, *await recall(self._pools, request, submission.tenant)

    async def _in_thread(self, work: Callable[..., _T], *arguments: Any) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def _terms(self, submission: Submission, request: Body, reply: Reply, key: str) -> Terms:
        policy, delivery = self.policy, request.delivery()
        is_kept = key or delivery.is_stored or reply.job.lane is not Lane.INTERACTIVE
        message_ends = reply.pool.model.card.eos_token_ids
        return Terms(
            url=reply.url,
            view=reply.view,
            stored=delivery.is_stored,
            idempotency_key=key,
            announced_as=_announcement(submission, delivery),
            is_streamed=delivery.is_streamed and submission.lane is None,
            prefixes=prefixes_of(reply.job, message_ends, delivery.cache_key),
            metadata=submission.metadata or labels_in(submission.body.get("metadata")),
            max_queued=policy.max_queued_jobs,
            max_attempts=policy.max_attempts,
            deadline_seconds=submission.deadline_seconds or policy.deadline_seconds,
            retention_seconds=(
                policy.retention_seconds if is_kept else policy.foreground_retention_seconds
            ),
        )

    async def _store_job(self, reply: Reply, terms: Terms, history: History) -> Reply:
        if not terms.stored:
            return await self._enqueue(reply, terms)
        if not history.response_id:
            return await self._enqueue_compact(reply, terms, None)
        conversations, turn = self._conversations, await self._in_thread(history.turn_of, reply)
        # Equal requests share a job's id, so each try names a part of its own.
        hold = Hold(reply.job.id, Place(history.conversation, secrets.token_hex(8)))
        try:
            seconds = terms.deadline_seconds + terms.retention_seconds
            if not await conversations.hold(hold, turn, seconds):
                raise previous_not_found(history.response_id)
            reply = await self._enqueue_compact(reply, terms, hold.place)
        except (RequestError, StoreFull):
            with suppress(StoreUnavailable):  # a try whose reply was lost may have got in
                await conversations.review(hold)
            raise
        with suppress(StoreUnavailable):  # the sweep does either, a little later
            if place_of(reply.view) == hold.place:
                await conversations.review_after(hold, terms.retention_seconds)
            else:
                await conversations.release(hold)
        return reply

    async def _enqueue_compact(self, reply: Reply, terms: Terms, place: Place | None) -> Reply:
        view, ended_record = compact(reply.job, reply.view, place)
        terms = replace(terms, view=view, ended_record=ended_record)
        return await self._enqueue(replace(reply, view=view), terms)

    async def _enqueue(self, reply: Reply, terms: Terms) -> Reply:
        quotas, job = self.policy.quotas, reply.job
        others = [pool.producer for pool in self._pools if pool is not reply.pool]
        terms = replace(terms, max_queued=await reply.pool.queue_limit(job, terms.max_queued))
        try:
            async with quotas.admitting(self._store, job, reply.pool.producer, others) as quota:
                is_new = await _submit_patiently(reply, replace(terms, quota=quota))
        except Refused as refusal:
            raise quotas.explain(refusal, job) from None
        # If an equal request won the race, its seed is the one in use.
        return reply if is_new else await Reply.load(reply.pool, job.id) or reply


def make_job(
    job_id: str,
    pool: Pool,
    submission: Submission,
    request: Body,
    history: Sequence[dict[str, Any]],
    *,
    is_strict: bool = False,
) -> Reply:
    """Blocks. Live requests and batch rows both become jobs here."""
    prepared = DIALECTS[submission.url].prepare(request, pool.model, history)
    if is_strict:
        refuse(prepared.ignored)
    usual_lane = Lane.BACKGROUND if request.delivery().is_background else Lane.INTERACTIVE
    job = Job(
        id=job_id,
        prompts=prepared.prompts,
        params=prepared.params,
        model=pool.model.card.name,
        fingerprint=pool.model.card.fingerprint,
        lane=submission.lane or usual_lane,
        tenant=submission.tenant,
        cache_salt=prepared.cache_salt,
        created_at=time.time(),
        traceparent=submission.traceparent,
        version=POOLING_VERSION if prepared.pooling else 1,
        pooling=prepared.pooling,
    )
    return Reply(pool, submission.url, job, for_packed_log(prepared.view))


async def _submit_patiently(reply: Reply, terms: Terms) -> bool:
    """Submitting twice is safe, and tells whether a try whose reply was lost took effect."""
    started = time.monotonic()
    for delay in _RESUBMIT_DELAYS:
        try:
            return await reply.pool.producer.submit(reply.job, terms)
        except StoreUnavailable:
            if time.monotonic() - started > _RESUBMIT_SECONDS:
                raise
            await asyncio.sleep(delay)
    return await reply.pool.producer.submit(reply.job, terms)


def _announcement(submission: Submission, delivery: Delivery) -> Announcement | None:
    """A client that waits on its connection needs no webhook."""
    return Announcement("job") if submission.lane is Lane.BACKGROUND else delivery.announcement
