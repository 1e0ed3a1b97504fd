"""Sends one streamed request and notes when its tokens arrive.

The client often shares its cores with the server, so it decodes only the fields that it counts.
"""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from tokenmill.errors import StartupError

_MAX_CAUSE_LENGTH = 300


@dataclass(frozen=True, slots=True)
class Target:
    url: str
    """With or without /v1."""
    model: str | None = None
    """None for the first model that the server lists."""
    api_key: str | None = field(default=None, repr=False)
    timeout_seconds: float = 600


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        if delta := self.delta:
            return bool(delta.content or delta.reasoning or delta.reasoning_content)
        return bool(self.text)


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


@dataclass(slots=True)
class TimedReply:
    sent_at: float
    """On the clock of `time.perf_counter`, as are the arrivals."""
    arrivals: list[float] = field(default_factory=list)
    """One for each chunk that carried text."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    """From the usage, or the number of arrivals where the server sends none."""
    status: int | None = None
    is_finished: bool = False
    failure: str | None = None


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session = session
        self._url = url.rstrip("/").removesuffix("/v1")
        self._decoder = msgspec.json.Decoder(_Chunk)

    async def first_model(self) -> str:
        try:
            async with self._session.get(f"{self._url}/v1/models") as response:
                if response.status != 200:
                    cause = await _refusal(response)
                    raise StartupError(f"cannot list the server's models: {cause}")
                models = msgspec.json.decode(await response.read())["data"]
                return str(min(models, key=lambda model: "task" in model)["id"])  # that generates
        except (aiohttp.ClientError, TimeoutError) as error:
            raise StartupError(f"cannot reach the server: {_describe(error)}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise StartupError("the server lists no model; name one with --model") from error

    async def stream(self, path: str, body: bytes, sent_at: float | None = None) -> TimedReply:
        """Never raises for the server's faults: they are the reply's `failure`."""
        reply = TimedReply(time.perf_counter() if sent_at is None else sent_at)
        try:
            async with self._session.post(self._url + path, data=body) as response:
                reply.status = response.status
                if response.status == 200:
                    await self._read_events(response.content, reply)
                else:
                    reply.failure = await _refusal(response)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, UnicodeError) as error:
            reply.failure = _describe(error)
        if reply.failure is None and not reply.is_finished:
            reply.failure = "the stream ended without a finish reason"
        reply.output_tokens = reply.output_tokens or len(reply.arrivals)
        return reply

    async def _read_events(self, content: aiohttp.StreamReader, reply: TimedReply) -> None:
        unfinished_line = b""
        async for received in content.iter_any():
            now = time.perf_counter()
            *lines, unfinished_line = (unfinished_line + received).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    _record(self._decoder.decode(data), now, reply)


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Client]:
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if target.api_key:
        headers["Authorization"] = f"Bearer {target.api_key}"
    limit = target.timeout_seconds
    async with aiohttp.ClientSession(
        # A pool would cap the load, and a POST on a connection that the server has just closed
        # for idleness would count as the server's failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=limit, sock_read=limit),
        headers=headers,
    ) as session:
        yield Client(session, target.url)


def _record(chunk: _Chunk, now: float, reply: TimedReply) -> None:
    if chunk.error is not None:
        reply.failure = f"error in the stream: {_message(chunk.error)}"
    for choice in chunk.choices or ():
        if choice.has_text:
            reply.arrivals.append(now)
        if choice.finish_reason:
            reply.is_finished = True
    if usage := chunk.usage:
        reply.prompt_tokens, reply.output_tokens = usage.prompt_tokens, usage.completion_tokens
        if usage.prompt_tokens_details:
            reply.cached_tokens = usage.prompt_tokens_details.cached_tokens or 0


async def _refusal(response: aiohttp.ClientResponse) -> str:
    text = await response.text(errors="replace")
    try:
        cause = msgspec.json.decode(text)["error"]
    except (ValueError, LookupError, TypeError):
        cause = text
    return f"HTTP {response.status}: {_message(cause)}"


def _describe(error: Exception) -> str:
    return _message(f"{type(error).__name__}: {error}")


def _message(cause: Any) -> str:
    """One short line, without the control characters that a server could aim at a terminal."""
    text = str(cause.get("message", cause) if isinstance(cause, dict) else cause)
    printable = "".join(each if each.isprintable() else " " for each in text[:_MAX_CAUSE_LENGTH])
    return " ".join(printable.split())
