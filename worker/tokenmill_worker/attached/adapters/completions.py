"""What the engines that stream from /v1/completions have in common."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, Generic, TypeVar

import msgspec

from tokenmill_worker.attached.adapter import Chunk
from tokenmill_worker.attached.client import EngineClient

ROUTE = "/v1/completions"

Choice = TypeVar("Choice")


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class Completion(msgspec.Struct, Generic[Choice]):
    choices: list[Choice] = []
    usage: _Usage | None = None
    error: Any = None


async def stream_completion(
    client: EngineClient,
    body: dict[str, Any],
    decoder: msgspec.json.Decoder[Completion[Choice]],
    read: Callable[[Choice], Chunk],
) -> AsyncGenerator[Chunk]:
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    async with aclosing(client.stream(ROUTE, body, decoder)) as events:
        async for event in events:
            if event.error:
                raise client.failure(event.error)
            if event.choices:
                yield read(event.choices[0])
            elif event.usage and (details := event.usage.prompt_tokens_details):
                yield Chunk((), cached_tokens=details.cached_tokens)
