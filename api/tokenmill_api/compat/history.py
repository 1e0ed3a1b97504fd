"""Release 1's stored responses, each of which had its whole input in its view."""

from dataclasses import replace
from typing import Any

import msgspec

from tokenmill.jobs import Status
from tokenmill_api.dialects.responses.view import ResponseView
from tokenmill_api.jobs import history
from tokenmill_api.jobs.pools import Pools
from tokenmill_api.jobs.replies import Reply


async def find_response(pools: Pools, response_id: str, tenant: str) -> tuple[Reply, Status] | None:
    found = await history.find_response(pools, response_id, tenant)
    if found is None or (items := await history.load_input(pools, found[0])) is None:
        return None
    reply, status = found
    whole = msgspec.Raw(msgspec.json.encode(items))
    view = msgspec.structs.replace(ResponseView.decode(reply.view), input_items=whole, place=None)
    return replace(reply, view=msgspec.json.encode(view)), status


async def load_history(pools: Pools, response_id: str, tenant: str) -> list[dict[str, Any]]:
    """Its last output has its logprobs."""
    items = (await history.find_history(pools, response_id, tenant)).items
    if (found := await history.find_response(pools, response_id, tenant)) is None:
        raise history.previous_not_found(response_id)
    output = (await found[0].so_far(found[1]))["output"]
    return [*items[: len(items) - len(output)], *output]
