"""Stored and background responses, as OpenAI's Responses API has them."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from tokenmill.errors import RequestError
from tokenmill.jobs import Status
from tokenmill_api.http.context import front_end, tenant_of
from tokenmill_api.http.streaming import EventStream, json_response
from tokenmill_api.jobs.history import find_response, forget, load_input
from tokenmill_api.jobs.replies import Reply

router = APIRouter(prefix="/v1/responses", tags=["responses"])


@router.get("/{response_id}")
async def get_response(
    request: Request,
    response_id: str,
    stream: bool = False,
    starting_after: Annotated[
        int | None, Query(ge=-1, description="Stream the events after this sequence number.")
    ] = None,
) -> Response:
    """The response as it stands, or its events."""
    reply, status = await _find(request, response_id)
    if stream:
        return EventStream(
            reply.stream(),
            job_id=reply.job.id,
            keep_alive_seconds=front_end(request).keep_alive_seconds,
            after=starting_after,
            url=reply.url,
        )
    return json_response(await reply.body_so_far(status), headers={"x-job-id": reply.job.id})


@router.post("/{response_id}/cancel")
async def cancel_response(request: Request, response_id: str) -> Response:
    """Cancels the response unless it has ended, and returns it."""
    reply, status = await _find(request, response_id)
    await reply.pool.producer.cancel(reply.job.id)
    return json_response(await reply.body_so_far(status), headers={"x-job-id": reply.job.id})


@router.delete("/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    """Cancels the response if it is running, and forgets it."""
    reply, _ = await _find(request, response_id)
    await forget(front_end(request).pools, reply)
    return json_response({"id": response_id, "object": "response", "deleted": True})


@router.get("/{response_id}/input_items")
async def list_input_items(
    request: Request,
    response_id: str,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
    after: str | None = None,
) -> Response:
    """The items that the response continues, those of earlier turns included."""
    reply, _ = await _find(request, response_id)
    if (items := await load_input(front_end(request).pools, reply)) is None:
        raise _not_found(response_id)
    items = items[:: 1 if order == "asc" else -1]
    if after is not None:
        ids = [item["id"] for item in items]
        if after not in ids:
            raise RequestError("'after' is not an input item of this response.", param="after")
        items = items[ids.index(after) + 1 :]
    page = items[:limit]
    return json_response(
        {
            "object": "list",
            "data": page,
            "first_id": page[0]["id"] if page else None,
            "last_id": page[-1]["id"] if page else None,
            "has_more": len(items) > limit,
        }
    )


async def _find(request: Request, response_id: str) -> tuple[Reply, Status]:
    found = await find_response(front_end(request).pools, response_id, tenant_of(request))
    if found is None:
        raise _not_found(response_id)
    return found


def _not_found(response_id: str) -> RequestError:
    message = f"There is no stored response {response_id[:100]!r}."
    return RequestError(message, status=404, code="response_not_found")
