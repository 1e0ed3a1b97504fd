"""Submit now and collect later: /v1/jobs."""

import asyncio
from contextlib import nullcontext, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tokenmill.broker.producer import JobState
from tokenmill.errors import RequestError
from tokenmill.jobs import Lane, Status, pool_of
from tokenmill_api.dialects.registry import DIALECTS
from tokenmill_api.http.context import front_end, tenant_of, traceparent_of
from tokenmill_api.http.openapi import json_body
from tokenmill_api.http.stopping import despite_a_stop
from tokenmill_api.http.streaming import EventStream, HungUp, json_response, while_connected
from tokenmill_api.jobs.pools import Pool
from tokenmill_api.jobs.replies import Reply
from tokenmill_api.jobs.submit import Submission
from tokenmill_api.jobs.urls import endpoint_of
from tokenmill_api.routes.generate import IdempotencyKey
from tokenmill_api.routes.submitting import submit

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

MAX_WAIT_SECONDS = 600
MAX_PAGE_SIZE = 100


class JobRequest(BaseModel):
    model_config = ConfigDict(strict=True)

    url: str = Field(description=f"One of {', '.join(DIALECTS)}.")
    body: dict[str, Any] = Field(description="What that endpoint takes.")
    deadline_seconds: float | None = Field(
        None, gt=0, description="When the job expires, if sooner than the server's default."
    )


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
        )
        return await despite_a_stop(_queue(request, submission))


@router.get("")
async def list_jobs(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 20,
    after: Annotated[str | None, Query(description="The last id of the page before.")] = None,
) -> Response:
    """Jobs of every model, newest first, without their results."""
    if after is not None and pool_of(after) is None:
        raise RequestError("'after' is not a job id.", param="after")
    pools, tenant = front_end(request).pools, tenant_of(request)
    listed = [pool.producer.list_ids(tenant, before=after, limit=limit + 1) for pool in pools]
    ids = sorted((job_id for ids in await asyncio.gather(*listed) for job_id in ids), reverse=True)
    page = ids[:limit]
    found = await asyncio.gather(*(pools.find(job_id, tenant) for job_id in page))
    return json_response(
        {
            "object": "list",
            "data": [_describe(*each) for each in found if each],
            "first_id": page[0] if page else None,
            "last_id": page[-1] if page else None,
            "has_more": len(ids) > limit,
        }
    )


@router.get("/{job_id}")
async def get_job(
    request: Request,
    job_id: str,
    wait: Annotated[
        float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the job's end.")
    ] = 0,
) -> Response:
    """The job, with its endpoint's usual body as `result` once it has completed."""
    pool, state = await _find(request, job_id)
    if wait and not state.status.is_final:
        with suppress(HungUp):
            await while_connected(request.receive, _wait_for_end(pool, job_id, wait))
        return await _result_response(pool, job_id)
    return await _job_response(pool, state)


@router.get("/{job_id}/events")
async def stream_job(
    request: Request,
    job_id: str,
    last_event_id: Annotated[int | None, Header(ge=0, description="Resume after this id.")] = None,
) -> Response:
    """The endpoint's usual chunks, with SSE ids that count from 0."""
    pool, state = await _find(request, job_id)
    return EventStream(
        (await _load(pool, job_id)).stream(),
        job_id=job_id,
        keep_alive_seconds=front_end(request).keep_alive_seconds,
        after=last_event_id,
        with_ids=True,
        url=state.url,
    )


@router.post("/{job_id}/cancel")
async def cancel_job(request: Request, job_id: str) -> Response:
    """Cancels the job unless it has ended, and returns it."""
    pool, _ = await _find(request, job_id)
    await pool.producer.cancel(job_id)
    return await _job_response(*await _find(request, job_id))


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
        return await _job_response(*await _find(request, job_id), status=202)


async def _find(request: Request, job_id: str) -> tuple[Pool, JobState]:
    found = await front_end(request).pools.find(job_id, tenant_of(request))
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


async def _job_response(pool: Pool, state: JobState, status: int = 200) -> Response:
    if state.status is Status.COMPLETED:
        return await _result_response(pool, state.id, status)
    return json_response(_describe(pool, state), status=status, headers={"x-job-id": state.id})


async def _result_response(pool: Pool, job_id: str, status: int = 200) -> Response:
    """For a job that is known to be the tenant's, and has probably completed."""
    state, ended = await pool.producer.result(job_id)
    if state is None:
        raise _not_found(job_id)
    job = _describe(pool, state)
    if ended:
        reply = Reply(pool, state.url, ended.job, ended.view, log=ended.events)
        job["result"] = await reply.body_so_far(state.status)
    return json_response(job, status=status, headers={"x-job-id": job_id})


def _describe(pool: Pool, state: JobState) -> dict[str, Any]:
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
        "result": None,
        "error": error if state.error_code else None,
    }
