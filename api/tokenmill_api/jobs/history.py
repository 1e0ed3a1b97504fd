"""Stored responses, and the conversation that a `previous_response_id` stands for."""

from typing import Any

from tokenmill.errors import RequestError
from tokenmill.jobs import Status
from tokenmill_api.dialects.responses import input_items
from tokenmill_api.jobs.pools import Pools
from tokenmill_api.jobs.replies import Reply


async def find_response(pools: Pools, response_id: str, tenant: str) -> tuple[Reply, Status] | None:
    prefix, _, suffix = response_id.partition("_")
    found = await pools.find(f"job_{suffix}", tenant) if prefix == "resp" else None
    if found is None:
        return None
    pool, state = found
    reply = await Reply.load(pool, state.id) if state.stored else None
    return (reply, state.status) if reply else None


async def load_history(pools: Pools, response_id: str, tenant: str) -> list[dict[str, Any]]:
    """Each response stores its whole input, so a conversation outlives its earlier turns."""
    found = await find_response(pools, response_id, tenant)
    if found is None:
        raise RequestError(
            f"The previous response {response_id[:100]!r} was not found. It may have been sent "
            "with 'store' false, deleted, or kept past its retention.",
            param="previous_response_id",
            code="previous_response_not_found",
        )
    reply, status = found
    if not status.is_final:
        raise RequestError(
            f"The previous response is still {status}.", param="previous_response_id"
        )
    return [*input_items(reply.job, reply.view), *(await reply.so_far(status))["output"]]
