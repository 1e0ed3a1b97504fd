"""Submit now and collect later: /v1/jobs."""

import asyncio
from collections.abc import Collection
from contextlib import nullcontext, suppress
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tokenmill.broker.producer import JobState
from tokenmill.errors import RequestError
from tokenmill.jobs import Lane, Status, pool_of
from tokenmill_api.dialects.registry import DIALECTS
from tokenmill_api.http.context import front_end, owner_of, tenant_of, traceparent_of
from tokenmill_api.http.openapi import json_body
from tokenmill_api.http.stopping import despite_a_stop
from tokenmill_api.http.streaming import EventStream, HungUp, json_response, while_connected
from tokenmill_api.jobs.history import forget
from tokenmill_api.jobs.listing import read_page
from tokenmill_api.jobs.metadata import Metadata
from tokenmill_api.jobs.pools import Pool
from tokenmill_api.jobs.replies import Reply
from tokenmill_api.jobs.submit import Submission
from tokenmill_api.jobs.urls import endpoint_of
from tokenmill_api.routes.generate import IdempotencyKey
from tokenmill_api.routes.submitting import submit

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

MAX_WAIT_SECONDS = 600
MAX_PAGE_SIZE = 100

PageSize = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]
Cursor = Annotated[str | None, Query(description="The `last_id` of the page before.")]
StatusFilter = Annotated[Status | None, Query(description="Only jobs that have this status.")]

_REPLY_PREFIXES = [dialect.renderer_type.id_prefix for dialect in DIALECTS.values()]


class JobRequest(BaseModel):
    model_config = ConfigDict(strict=True)

    url: str = Field(description=f"One of {', '.join(DIALECTS)}.")
    body: dict[str, Any] = Field(description="What that endpoint takes.")
    deadline_seconds: float | None = Field(
        None, gt=0, description="When the job expires, if sooner than the server's default."
    )
    metadata: Metadata | None = Field(None, description="Your own labels, kept with the job.")


@router.post("", status_code=202, openapi_extra=json_body(JobRequest))
async def submit_job(request: Request, idempotency_key: IdempotencyKey = None) -> Response:
    """Queues a request in the background lane."""
    parts = front_end(request)
    async with parts.bodies.json(request) as body:
        asked = _parse(body, parts.submitter.policy.deadline_seconds)
        submission = Submission(
            url=asked.url,
            body=asked.body,
            tenant=tenant_of(request),
            lane=Lane.BACKGROUND,
            idempotency_key=idempotency_key,
            traceparent=traceparent_of(request),
            deadline_seconds=asked.deadline_seconds,
            metadata=asked.metadata,
        )
        return await despite_a_stop(_queue(request, submission))


@router.get("")
async def list_jobs(
    request: Request, limit: PageSize = 20, after: Cursor = None, status: StatusFilter = None
) -> Response:
    """Jobs of every model, newest first, without their results."""
    return await page_response(request, [tenant_of(request)], status, after, limit)


@router.get("/{job_id}")
async def get_job(
    request: Request,
    job_id: str,
    wait: Annotated[
        float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the job's end.")
    ] = 0,
) -> Response:
    """The job, with its endpoint's usual body as `result` once it has completed.

    Here and below, the id of the job's reply will do as well as its own.
    """
    pool, state = await _find(request, job_id)
    if wait and not state.status.is_final:
        with suppress(HungUp):
            await while_connected(request.receive, _wait_for_end(pool, state.id, wait))
        return await _result_response(request, pool, state.id)
    return await _job_response(request, pool, state)


@router.get("/{job_id}/events")
async def stream_job(
    request: Request,
    job_id: str,
    last_event_id: Annotated[int | None, Header(ge=0, description="Resume after this id.")] = None,
) -> Response:
    """The endpoint's usual chunks, with SSE ids that count from 0."""
    pool, state = await _find(request, job_id)
    return EventStream(
        (await _load(pool, state.id)).stream(),
        job_id=state.id,
        keep_alive_seconds=front_end(request).keep_alive_seconds,
        after=last_event_id,
        with_ids=True,
        url=state.url,
    )


@router.post("/{job_id}/cancel")
async def cancel_job(request: Request, job_id: str) -> Response:
    """Cancels the job unless it has ended, and returns it."""
    pool, state = await _find(request, job_id)
    await pool.producer.cancel(state.id)
    return await _job_response(request, *await _find(request, job_id))


@router.delete("/{job_id}")
async def delete_job(request: Request, job_id: str) -> Response:
    """Cancels the job unless it has ended, and forgets it with its prompt and its reply."""
    pool, state = await _find(request, job_id)
    await forget(front_end(request).pools, await _load(pool, state.id))
    return json_response({"id": state.id, "object": "job", "deleted": True})


async def page_response(
    request: Request, tenants: Collection[str], status: Status | None, after: str | None, limit: int
) -> Response:
    if after is not None and pool_of(after) is None:
        raise RequestError("'after' is not a job id.", param="after")
    pools = front_end(request).pools
    page = await read_page(
        pools.store, pools.shards, tenants, status=status, after=after, limit=limit
    )
    found = filter(None, await asyncio.gather(*(pools.find(job_id, None) for job_id in page.ids)))
    data = [
        _describe(request, pool, state) for pool, state in found if status in (None, state.status)
    ]
    return json_response(
        {
            "object": "list",
            "data": data,
            "first_id": page.ids[0] if page.ids else None,
            "last_id": page.last_id,
            "has_more": page.has_more,
        }
    )


def _parse(body: dict[str, Any], longest_deadline: float) -> JobRequest:
    try:
        asked = JobRequest.model_validate(body)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        raise RequestError(f"Invalid '{name}': {fault['msg']}.", param=name) from None
    asked.url = endpoint_of(asked.url)
    if asked.url not in DIALECTS:
        raise RequestError(f"'url' must be one of {', '.join(DIALECTS)}.", param="url")
    if (asked.deadline_seconds or 0) > longest_deadline:
        message = f"'deadline_seconds' may be at most {longest_deadline:g}."
        raise RequestError(message, param="deadline_seconds")
    return asked


async def _queue(request: Request, submission: Submission) -> Response:
    _, reply = await submit(request, submission)
    job_id = reply.job.id
    with nullcontext() if submission.idempotency_key else reply.pool.abandoning_in_outage(job_id):
        return await _job_response(request, *await _find(request, job_id), status=202)


async def _find(request: Request, job_id: str) -> tuple[Pool, JobState]:
    prefix = next(filter(job_id.startswith, _REPLY_PREFIXES), None)
    own_id = f"job_{job_id.removeprefix(prefix)}" if prefix else job_id
    found = await front_end(request).pools.find(own_id, owner_of(request))
    if found is None:
        raise _not_found(job_id)
    return found


async def _load(pool: Pool, job_id: str) -> Reply:
    reply = await Reply.load(pool, job_id)
    if reply is None:
        raise _not_found(job_id)
    return reply


def _not_found(job_id: str) -> RequestError:
    message = f"There is no job {job_id[:100]!r}. It may be past its retention."
    return RequestError(message, status=404, code="job_not_found")


async def _wait_for_end(pool: Pool, job_id: str, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await pool.wait_for_end(job_id)


async def _job_response(
    request: Request, pool: Pool, state: JobState, status: int = 200
) -> Response:
    if state.status is Status.COMPLETED:
        return await _result_response(request, pool, state.id, status)
    return json_response(
        _describe(request, pool, state), status=status, headers={"x-job-id": state.id}
    )


async def _result_response(
    request: Request, pool: Pool, job_id: str, status: int = 200
) -> Response:
    """For a job that is known to be the tenant's, and has probably completed."""
    state, ended = await pool.producer.result(job_id)
    if state is None:
        raise _not_found(job_id)
    job = _describe(request, pool, state)
    if ended:
        reply = Reply(pool, state.url, ended.job, ended.view, log=ended.events)
        job["result"] = await reply.body_so_far(state.status)
    return json_response(job, status=status, headers={"x-job-id": job_id})


def _describe(request: Request, pool: Pool, state: JobState) -> dict[str, Any]:
    times = {
        "created_at": state.created_ms,
        "started_at": state.started_ms,
        "first_token_at": state.first_token_ms,
        "ended_at": state.ended_ms,
        "deadline_at": state.deadline_ms,
        "retained_until": state.ended_ms and state.ended_ms + state.retention_ms,
    }
    error = {"code": state.error_code, "message": state.error_message}
    reason = pool.why_waiting(state)
    return {
        "id": state.id,
        "object": "job",
        "url": state.url,
        "model": pool.model.card.name,
        **({"tenant": state.tenant} if owner_of(request) is None else {}),
        "lane": state.lane,
        "status": state.status,
        **({"waiting_reason": reason} if reason else {}),
        "attempts": state.attempts,
        "worker": state.worker,
        **{name: milliseconds and milliseconds / 1000 for name, milliseconds in times.items()},
        "progress": {
            "generated_tokens": state.generated_tokens,
            "finished_choices": state.finished_choices,
            "choices": state.choices,
        },
        **({"metadata": msgspec.json.decode(state.metadata)} if state.metadata else {}),
        "result": None,
        "error": error if state.error_code else None,
    }
