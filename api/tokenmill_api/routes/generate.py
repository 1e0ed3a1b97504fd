"""The endpoints that answer with a job's reply, which differ only in their dialect."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response

from tokenmill.broker.store import StoreUnavailable
from tokenmill.jobs import Status
from tokenmill_api.dialects.generation import Delivery
from tokenmill_api.dialects.registry import DIALECTS
from tokenmill_api.http.context import front_end, tenant_of, traceparent_of
from tokenmill_api.http.errors import ending_response, error_response
from tokenmill_api.http.openapi import json_body
from tokenmill_api.http.stopping import despite_a_stop
from tokenmill_api.http.streaming import (
    EventStream,
    HungUp,
    json_response,
    stopping_error,
    while_connected,
)
from tokenmill_api.jobs.replies import Reply
from tokenmill_api.jobs.submit import Submission
from tokenmill_api.routes.submitting import submit

router = APIRouter(tags=["generate"])

IdempotencyKey = Annotated[
    str | None, Header(description="The same key and body give the same job.")
]


async def _submit(url: str, request: Request, key: str | None) -> tuple[Delivery, Reply]:
    """Apart, so that the body is freed before the wait for the reply."""
    async with front_end(request).bodies.json(request) as body:
        submission = Submission(
            url=url,
            body=body,
            tenant=tenant_of(request),
            idempotency_key=key,
            traceparent=traceparent_of(request),
        )
        return await submit(request, submission)


async def _generate(url: str, request: Request, idempotency_key: str | None) -> Response:
    delivery, reply = await _submit(url, request, idempotency_key)
    job_id = reply.job.id
    headers = {"x-job-id": job_id}
    # The client of a keyed or background request can come back for it.
    is_attended = idempotency_key is None and not delivery.is_background
    abandon = partial(reply.pool.abandon, job_id) if is_attended else None

    if delivery.is_streamed:
        return EventStream(
            reply.stream(),
            job_id=job_id,
            keep_alive_seconds=front_end(request).keep_alive_seconds,
            on_hang_up=abandon,
            url=url,
        )
    if delivery.is_background:
        with nullcontext() if idempotency_key else reply.pool.abandoning_in_outage(job_id):
            return json_response(await despite_a_stop(_so_far(reply)), headers=headers)
    try:
        body, ending = await while_connected(request.receive, reply.final_body())
    except HungUp:
        if abandon:
            await abandon()
        return Response(status_code=499)
    except asyncio.CancelledError:  # by the server, once --drain-seconds have passed
        advice = "The job goes on. Send the request again with the same Idempotency-Key."
        if abandon:  # the client's retry will be another job
            await abandon()
            advice = "The job is cancelled. Send the request again."
            with suppress(StoreUnavailable):  # it may have completed first
                state = await reply.pool.producer.state(job_id)
                if state and state.status is Status.COMPLETED:
                    return json_response(await reply.body_so_far(state.status), headers=headers)
        return error_response(stopping_error(advice), headers, url)
    if ending.status is not Status.COMPLETED:
        return ending_response(ending, headers, url)
    return json_response(body, headers=headers)


async def _so_far(reply: Reply) -> object:
    state = await reply.pool.producer.state(reply.job.id)
    return await reply.body_so_far(state.status if state else Status.QUEUED)


def _endpoint(url: str) -> Callable[..., Awaitable[Response]]:
    async def generate(request: Request, idempotency_key: IdempotencyKey = None) -> Response:
        """As OpenAI's endpoint, streamed or not. The `x-job-id` header names the job."""
        return await _generate(url, request, idempotency_key)

    return generate


for _url, _dialect in DIALECTS.items():
    router.add_api_route(
        _url,
        _endpoint(_url),
        methods=["POST"],
        name=f"create {_url.removeprefix('/v1/').replace('/', ' ')}",
        openapi_extra=json_body(_dialect.request_type),
    )
