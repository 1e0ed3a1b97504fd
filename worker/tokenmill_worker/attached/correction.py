"""Draws one token under a mask, from an engine that takes only short lists of ids."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from contextlib import aclosing

import numpy as np
from numpy.typing import NDArray

from tokenmill_worker.attached.adapter import Adapter, Call, Chunk
from tokenmill_worker.attached.client import EngineError

_SHORT_LIST = 1024
_MOST_REDRAWS = 8
_HEATS_AT_ONCE = 8


async def draw_under_mask(
    adapter: Adapter,
    make_call: Callable[..., Call],
    mask: NDArray[np.bool_],
    offender: int,
    max_bias: int,
) -> Chunk:
    """`make_call` takes `banned`, `allowed` and `attempt`. `offender` was drawn and is illegal."""
    attempts = itertools.count(1)

    async def draw(banned: Sequence[int] = (), allowed: Sequence[int] = ()) -> Chunk:
        chunk = await first_token(
            adapter, make_call(banned=banned, allowed=allowed, attempt=next(attempts))
        )
        if allowed and chunk.token_ids[0] not in allowed:
            raise EngineError(f"it drew token {chunk.token_ids[0]}, which was not allowed")
        return chunk

    num_legal = int(mask.sum())
    # Inside a JSON string nearly every token is legal, and banning a few is the shorter request.
    is_short = len(mask) - num_legal <= min(_SHORT_LIST, max_bias)
    banned = np.flatnonzero(~mask).tolist() if is_short else [offender]
    for _ in range(min((num_legal - 1) // _SHORT_LIST, _MOST_REDRAWS, max_bias)):
        chunk = await draw(banned=banned)
        if mask[chunk.token_ids[0]]:
            return chunk
        banned.append(chunk.token_ids[0])
    # Too many to list go through heats, whose winners meet in the last draw.
    legal, size = np.flatnonzero(mask).tolist(), adapter.max_allowed
    while len(legal) > size:
        heats, legal = [legal[at : at + size] for at in range(0, len(legal), size)], []
        for at in range(0, len(heats), _HEATS_AT_ONCE):
            draws = [asyncio.create_task(draw(allowed=h)) for h in heats[at : at + _HEATS_AT_ONCE]]
            try:
                legal += [winner.token_ids[0] for winner in await asyncio.gather(*draws)]
            finally:
                for task in draws:
                    task.cancel()
    return await draw(allowed=legal)


async def first_token(adapter: Adapter, call: Call) -> Chunk:
    """Of a call for one token. It is read to its end, by when the engine has freed its place."""
    async with aclosing(adapter.generate(call)) as chunks:
        drawn = [chunk async for chunk in chunks if chunk.token_ids]
    if not drawn:
        raise EngineError("it ended a reply without a token")
    return drawn[0]
