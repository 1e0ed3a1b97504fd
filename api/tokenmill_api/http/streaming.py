"""Writes replies to the connection, and notices when the client has gone."""

import asyncio
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from tokenmill.errors import RequestError
from tokenmill_api.dialects.registry import DIALECTS
from tokenmill_api.dialects.rendering import Frame, Packed, pack

T = TypeVar("T")

_WRITE_BYTES = 2**18
_KEEP_ALIVE = b": keep-alive\n\n"
# After an id, the OpenAI SDK takes any blank line for an event. So this joins the next event's
# block, which must not begin with a comment, or some readers skip it. 3 s is what browsers wait.
_KEEP_ALIVE_AMONG_IDS = b"retry: 3000\n: keep-alive\n"
# JSON may hold these as they are, but `str.splitlines`, and so httpx, cuts at them.
_LINE_BREAKS = tuple((each.encode(), b"\\u%04x" % ord(each)) for each in "\x85\u2028\u2029")


class HungUp(Exception):
    """The client closed its connection."""


def json_response(
    body: object, *, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """`body` may be packed, or have packed parts. A large one is sent in pieces."""
    pieces = pack(body).pieces()
    if (size := sum(map(len, pieces))) <= _WRITE_BYTES:
        return Response(b"".join(pieces), status, headers, media_type="application/json")
    headers = {**(headers or {}), "content-length": str(size)}
    return StreamingResponse(_in_turns(pieces), status, headers, media_type="application/json")


async def _in_turns(pieces: list[bytes]) -> AsyncIterator[bytes]:
    for body in _coalesced(pieces):
        yield body
        await asyncio.sleep(0)  # a write waits only for a client that is slow


def _coalesced(pieces: list[bytes]) -> Iterator[bytes]:
    start = size = 0
    for end, piece in enumerate(pieces, 1):
        size += len(piece)
        if size >= _WRITE_BYTES or end == len(pieces):
            yield b"".join(pieces[start:end])
            start, size = end, 0


def stopping_error(advice: str) -> RequestError:
    """For a request that the server cancels, once --drain-seconds have passed."""
    message = f"This front end is stopping. {advice}"
    return RequestError(message, status=503, code="front_end_stopping", retry_after=1)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """The result of `work`, which is cancelled with HungUp if the client leaves first."""
    working = asyncio.create_task(work)
    watching = asyncio.create_task(disconnection(receive))
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise HungUp
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


async def disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class EventStream(Response):
    """Server-sent events. It writes straight to ASGI, each run of frames at once unless it is long.

    A write waits for a slow client, whose feed then falls back on the log instead of buffering.
    """

    def __init__(
        self,
        runs: AsyncGenerator[Sequence[Frame]],
        *,
        job_id: str,
        keep_alive_seconds: float,
        after: int | None = None,
        with_ids: bool = False,
        on_hang_up: Callable[[], Awaitable[None]] | None = None,
        url: str = "/v1/completions",
    ) -> None:
        """Frames are numbered from 0, and those up to `after` are left out. `url` is the job's."""
        self.status_code = 200
        self.background = None
        self.media_type = "text/event-stream"
        self.init_headers(
            {"x-job-id": job_id, "cache-control": "no-cache", "x-accel-buffering": "no"}
        )
        self._job_id = job_id
        self._dialect = DIALECTS[url]
        self._runs = runs
        self._keep_alive_seconds = keep_alive_seconds
        self._first_wanted = 0 if after is None else after + 1
        self._with_ids = with_ids
        self._on_hang_up = on_hang_up
        self._count = 0
        self._count_written: int | None = 0
        """None while only a part of a frame has been written."""
        self._is_whole = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        ending = b""
        try:
            await while_connected(receive, self._pump(send))
        except HungUp:
            if self._on_hang_up:
                await self._on_hang_up()
            return
        except asyncio.CancelledError:
            ending = b"" if self._is_whole else self._how_to_resume()
        await send({"type": "http.response.body", "body": ending})

    async def _pump(self, send: Send) -> None:
        keep_alive = _KEEP_ALIVE_AMONG_IDS if self._with_ids else _KEEP_ALIVE
        quiet_since = None
        async with aclosing(self._runs) as runs:
            async for frames in runs:
                if await self._write(frames, send):
                    quiet_since = None
                    continue
                now = time.monotonic()
                quiet_since = quiet_since or now
                if now - quiet_since >= self._keep_alive_seconds:
                    quiet_since = now
                    await _send_more(keep_alive, send)
        self._is_whole = True

    async def _write(self, frames: Sequence[Frame], send: Send) -> bool:
        """False if none of them is wanted."""
        has_written = False
        for body, count in self._bodies(frames):
            if body:
                if has_written:
                    await asyncio.sleep(0)
                await _send_more(_without_line_breaks(body), send)
                has_written = True
            self._count_written = count
        return has_written

    def _bodies(self, frames: Sequence[Frame]) -> Iterator[tuple[bytes, int | None]]:
        """Each write, and the number of the frame that follows it unless it ends within one."""
        first = max(self._count, self._first_wanted)
        wanted = frames[first - self._count :]
        self._count += len(frames)
        pending: list[bytes] = []
        size = 0
        for number, frame in enumerate(wanted, first):
            if self._with_ids:
                pending.append(b"id: %d\n" % number)
            if isinstance(frame, Packed):
                yield from ((body, None) for body in _coalesced([*pending, *frame.pieces()]))
                pending, size = [], _WRITE_BYTES
            else:
                pending.append(frame)
                size += len(frame)
            if size >= _WRITE_BYTES:
                yield b"".join(pending), number + 1
                pending, size = [], 0
        yield b"".join(pending), self._count

    def _how_to_resume(self) -> bytes:
        """It has no id, since it is no event of the job's. Nothing can follow a part of a frame."""
        if self._count_written is None:
            return b""
        number = max(self._count_written, self._first_wanted)
        advice = f"The job {self._job_id} goes on. To resume, GET /v1/jobs/{self._job_id}/events"
        advice += f" with the header 'Last-Event-ID: {number - 1}'." if number else "."
        return self._dialect.error_frame(stopping_error(advice), number)


def _send_more(body: bytes, send: Send) -> Awaitable[None]:
    return send({"type": "http.response.body", "body": body, "more_body": True})


def _without_line_breaks(body: bytes) -> bytes:
    if not body.isascii():
        for character, escape in _LINE_BREAKS:
            body = body.replace(character, escape)
    return body
