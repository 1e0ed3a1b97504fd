"""Each tenant's limits, which hold across front ends, models and shards.

A pool checks and counts in the script that queues a job, against what the other pools had left a
moment before. Requests that race to different pools could so pass a limit together. Near the limit,
they therefore go one at a time.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.broker.admission_lock import admission_lock
from tokenmill.broker.producer import Producer, Quota, Refused
from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill.errors import RequestError, StartupError
from tokenmill.jobs import Job, Lane

_USUAL_WAIT_SECONDS = 2
# A limit is near once fewer jobs fit than 64 front ends could be submitting at the same time.
_SUBMISSIONS_AT_ONCE, _NEAR_JOBS = 4, 256
_TURN_SECONDS = 20


@dataclass(frozen=True, slots=True)
class Allowance:
    """Where a tenant stands against one limit."""

    unit: str
    limit: int
    used: int
    reset_seconds: int


class Quotas:
    def __init__(
        self, jobs: Sequence[str], tokens: Sequence[str], tenants: Collection[str]
    ) -> None:
        """`jobs` and `tokens` hold `N` for every tenant and `TENANT:N` for one."""
        self._jobs = _parse("--tenant-max-queued-jobs", jobs, tenants)
        self._tokens = _parse("--tenant-tokens-per-minute", tokens, tenants)
        self._turns = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_SUBMISSIONS_AT_ONCE)
        )

    @asynccontextmanager
    async def admitting(
        self, store: Store, job: Job, own: Producer, other_models: Sequence[Producer]
    ) -> AsyncIterator[Quota]:
        """Gives what the job's own pool may use, for as long as the job is being submitted."""
        others = [each for each in (own.beside(job.id), *other_models) if each.shards]
        is_limited = self._jobs.get(job.tenant) or self._tokens.get(job.tenant)
        if not (others and is_limited and job.lane is not Lane.BATCH):
            yield await self.left_for(job, others)
            return
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(_TURN_SECONDS):
                    await stack.enter_async_context(self._turns[job.tenant])
                    left = await self.left_for(job, [own, *other_models])
                    if 1 <= _num_fitting(job, left) < _NEAR_JOBS:
                        await stack.enter_async_context(admission_lock(store, job.tenant))
            except TimeoutError:
                raise StoreUnavailable("no turn in time") from None
            if left.jobs is not None and left.jobs < 1:
                yield Quota(jobs=0)  # whatever has ended in its own pool since
            else:
                yield await self.left_for(job, others)

    async def left_for(self, job: Job, other_pools: Sequence[Producer]) -> Quota:
        """What the job's own pool may use. Batch rows are exempt: their window bounds them."""
        jobs, tokens = self._jobs.get(job.tenant), self._tokens.get(job.tenant)
        if job.lane is Lane.BATCH or not (jobs or tokens):
            return Quota()
        if tokens and (asked := sum(map(len, job.prompts))) > tokens:
            message = f"The prompt has {asked} tokens, and your limit is {tokens} a minute."
            raise RequestError(message, code="request_too_large")
        used = await asyncio.gather(*(pool.quota_used(job.tenant) for pool in other_pools))
        return Quota(
            jobs and jobs - sum(its_jobs for its_jobs, _ in used),
            tokens and tokens - sum(its_tokens for _, its_tokens in used),
        )

    async def allowances(self, tenant: str, pools: Sequence[Producer]) -> list[Allowance]:
        """Asks the store only about a tenant that has a limit."""
        jobs, tokens = self._jobs.get(tenant), self._tokens.get(tenant)
        if not (jobs or tokens):
            return []
        uses = await asyncio.gather(*(pool.read_quota(tenant) for pool in pools))
        found = []
        if jobs:
            used = sum(use.jobs for use in uses)
            # Nobody knows when a job will end.
            wait_seconds = _USUAL_WAIT_SECONDS if used >= jobs else 0
            found.append(Allowance("requests", jobs, used, wait_seconds))
        if tokens:
            used = sum(use.tokens for use in uses)
            found.append(Allowance("tokens", tokens, used, max(use.reset_seconds for use in uses)))
        return found

    def explain(self, refusal: Refused, job: Job) -> RequestError:
        jobs, tokens = self._jobs.get(job.tenant), self._tokens.get(job.tenant)
        messages = {
            "queue_full": f"The {job.lane} queue of this model is full.",
            "too_many_jobs": f"You are at your limit of {jobs} unfinished jobs.",
            "too_many_tokens": f"You are at your limit of {tokens} tokens a minute.",
        }
        return RequestError(
            messages[refusal.reason],
            status=429,
            code=refusal.reason,
            retry_after=refusal.wait_seconds or _USUAL_WAIT_SECONDS,
        )


def _num_fitting(job: Job, left: Quota) -> float:
    """How many such jobs the tenant may yet submit."""
    by_tokens = math.inf if left.tokens is None else left.tokens / sum(map(len, job.prompts))
    return min(by_tokens, math.inf if left.jobs is None else left.jobs)


class _Limits(NamedTuple):
    stated: dict[str, int]
    """Under the empty name, for every other tenant, also one whose key is added later."""

    def get(self, tenant: str) -> int | None:
        return self.stated.get(tenant) or self.stated.get("")


def _parse(flag: str, entries: Sequence[str], tenants: Collection[str]) -> _Limits:
    stated = {}
    for entry in entries:
        tenant, _, number = entry.rpartition(":")
        if not number.isdecimal() or int(number) < 1:
            raise StartupError(f"{flag} takes N or TENANT:N with N at least 1, not {entry!r}")
        if tenant and tenant not in tenants:
            raise StartupError(f"{flag} names the tenant {tenant!r}, which has no key")
        stated[tenant] = int(number)
    return _Limits(stated)
