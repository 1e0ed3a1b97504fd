"""Stored responses, and what a `previous_response_id` or an `item_reference` stands for."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenmill.errors import RequestError
from tokenmill.jobs import Status
from tokenmill_api.dialects.base import Body
from tokenmill_api.dialects.responses import Place, input_items, place_of, response_of
from tokenmill_api.jobs.conversations import Conversations, Hold, Turn
from tokenmill_api.jobs.pools import Pools
from tokenmill_api.jobs.replies import Reply
from tokenmill_api.limits import MAX_BODY_BYTES, MAX_REFERENCED_RESPONSES

_MOST_BYTES_ON_THE_LOOP = 2**18


@dataclass(frozen=True, slots=True)
class History:
    """All that comes before a request's own input."""

    items: Sequence[dict[str, Any]] = ()
    response_id: str = ""
    """Of the response that the request continues."""
    place: Place | None = None
    """Of that response's input, unless its view has it."""
    num_placed: int = 0
    """How many of the items are in the conversation already."""

    @property
    def conversation(self) -> str:
        """It is named after its first response."""
        return self.place.conversation if self.place else self.response_id

    def turn_of(self, reply: Reply) -> Turn:
        """Blocks. `reply` continues this history, and its view still has the whole input."""
        items, end = input_items(reply.job, reply.view), len(self.items)
        shared, own = map(msgspec.json.encode, (items[self.num_placed : end], items[end:]))
        return Turn(self.place.part if self.place else "", shared, own)


async def recall(pools: Pools, request: Body, tenant: str) -> tuple[Body, History]:
    """The request with the items that it refers to, and the history that it continues."""
    delivery = request.delivery()
    if delivery.refers_to:
        request = request.with_items(await _load_items(pools, delivery.refers_to, tenant))
    if delivery.continues is None:
        return request, History()
    return request, await find_history(pools, delivery.continues, tenant)


async def find_response(pools: Pools, response_id: str, tenant: str) -> tuple[Reply, Status] | None:
    prefix, _, suffix = response_id.partition("_")
    found = await pools.find(f"job_{suffix}", tenant) if prefix == "resp" else None
    if found is None:
        return None
    pool, state = found
    reply = await Reply.load(pool, state.id) if state.stored else None
    return (reply, state.status) if reply else None


async def find_history(pools: Pools, response_id: str, tenant: str) -> History:
    found = await find_response(pools, response_id, tenant)
    if found is None:
        raise previous_not_found(response_id)
    reply, status = found
    if not status.is_final:
        raise RequestError(
            f"The previous response is still {status}.", param="previous_response_id"
        )
    items, place = await load_input(pools, reply), place_of(reply.view)
    if items is None:
        raise previous_not_found(response_id)
    output = await _output_of(reply, status)
    return History([*items, *output], response_id, place, len(items) if place else 0)


async def load_input(
    pools: Pools, reply: Reply, *, with_earlier: bool = True
) -> list[dict[str, Any]] | None:
    """A response's input, with earlier turns at least if asked. None if it has just gone."""
    if (place := place_of(reply.view)) is None:
        if len(reply.view) > _MOST_BYTES_ON_THE_LOOP:
            return await asyncio.to_thread(input_items, reply.job, reply.view)
        return input_items(reply.job, reply.view)
    parts = await _conversations(pools).read(place, with_earlier=with_earlier)
    if parts is None:
        return None
    if sum(map(len, parts)) > _MOST_BYTES_ON_THE_LOOP:
        return await asyncio.to_thread(_decode, parts)
    return _decode(parts)


async def forget(pools: Pools, reply: Reply) -> None:
    """Deletes a response, and the items that no other needs."""
    if (place := place_of(reply.view)) is None:
        await reply.pool.producer.delete(reply.job.id)
        return
    conversations, hold = _conversations(pools), Hold(reply.job.id, place)
    await conversations.review_soon(hold)
    await reply.pool.producer.delete(reply.job.id)
    await conversations.release(hold)


def previous_not_found(response_id: str) -> RequestError:
    return RequestError(
        f"The previous response {response_id[:100]!r} was not found. It may have been sent "
        "with 'store' false, deleted, or kept past its retention.",
        param="previous_response_id",
        code="previous_response_not_found",
    )


async def _load_items(pools: Pools, ids: Sequence[str], tenant: str) -> dict[str, dict[str, Any]]:
    """Those that are there, and whole."""
    wanted, items, size = Counter(ids), {}, 0
    response_ids = set(filter(None, map(response_of, wanted)))
    if len(response_ids) > MAX_REFERENCED_RESPONSES:
        message = f"'input' refers to the items of more than {MAX_REFERENCED_RESPONSES} responses."
        raise RequestError(message, param="input")
    for response_id in response_ids:  # one by one, since each may be as large as a body
        found = await find_response(pools, response_id, tenant)
        for item in await _own_items(pools, *found) if found else ():
            if item["id"] in wanted and item["id"] not in items and item["status"] != "in_progress":
                items[item["id"]] = item
                size += wanted[item["id"]] * len(msgspec.json.encode(item))
        if size > MAX_BODY_BYTES:
            message = f"'input' refers to more than {MAX_BODY_BYTES // 2**20} MiB of items."
            raise RequestError(message, param="input")
    return items


async def _own_items(pools: Pools, reply: Reply, status: Status) -> list[dict[str, Any]]:
    """An id names the response that first had the item, so earlier turns need not be read."""
    items = await load_input(pools, reply, with_earlier=False)
    return [*(items or ()), *await _output_of(reply, status)]


async def _output_of(reply: Reply, status: Status) -> list[dict[str, Any]]:
    body = await reply.body_so_far(status, is_text_only=True)
    output: list[dict[str, Any]] = body.unpack()["output"]
    return output


def _decode(parts: list[bytes]) -> list[dict[str, Any]]:
    return [item for part in parts for item in msgspec.json.decode(part)]


def _conversations(pools: Pools) -> Conversations:
    return Conversations(pools.store)
