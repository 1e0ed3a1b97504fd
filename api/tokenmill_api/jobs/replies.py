"""A job's reply, as a fold over its log: whole, as far as it has come, or frame by frame."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from tokenmill.broker.log import JOB_LOST
from tokenmill.errors import RequestError
from tokenmill.events import Ended, Event, Prefilled, Token
from tokenmill.jobs import Job, Status
from tokenmill_api.dialects.registry import DIALECTS
from tokenmill_api.dialects.rendering import Frame, Packed, Renderer
from tokenmill_api.jobs.pools import Pool

# Each is a few milliseconds of work. Less than that is quicker on the event loop than in a thread.
_MOST_VALUES_ON_THE_LOOP = 2048
_MOST_CHOICES_ON_THE_LOOP = 64


class _Notes(msgspec.Struct):
    """The part of a view that is read without rendering."""

    ignored: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Reply:
    pool: Pool
    url: str
    job: Job
    view: bytes
    log: Sequence[Event] = ()
    """The whole of it, if that has been read with the job."""

    @classmethod
    async def load(cls, pool: Pool, job_id: str) -> Self | None:
        found = await pool.producer.load(job_id)
        return cls(pool, *found) if found else None

    def with_id(self, job_id: str) -> Self:
        return replace(self, job=msgspec.structs.replace(self.job, id=job_id))

    @property
    def ignored(self) -> tuple[str, ...]:
        """The parts of the request that had no effect. A name may hold any text of the client's."""
        return msgspec.json.decode(self.view, type=_Notes).ignored

    async def body_so_far(self, status: Status, *, is_text_only: bool = False) -> Packed:
        """For the log as it stands. `status` must have been read before this call.

        `is_text_only` leaves out logprobs, and all that the log says about the prompts.
        """
        renderer = await self._renderer(streaming=False)
        async for events in self._pages():
            await _fold(renderer, _text_of(events) if is_text_only else events)
        return await self._body(renderer, status)

    async def final_body(self) -> tuple[Packed, Ended]:
        """Waits for the job's end."""
        renderer = await self._renderer(streaming=False)
        ending = JOB_LOST
        with self.pool.follow(self.job.id, is_stream=False) as feed:
            async for events in feed:
                await _fold(renderer, events)
                if events and isinstance(events[-1], Ended):
                    ending = events[-1]
        return await self._body(renderer, ending.status), ending

    async def stream(self) -> AsyncGenerator[Sequence[Frame]]:
        """Runs of SSE frames, from the first on. While the job is quiet, the runs are empty."""
        renderer = await self._renderer(streaming=True)
        with self.pool.follow(self.job.id) as feed:
            yield renderer.open()
            async for events in feed:
                yield await _fold(renderer, events)

    async def so_far(self, status: Status) -> dict[str, Any]:
        """Release 1's form of `body_so_far`, which takes ten times the memory."""
        return (await self.body_so_far(status)).unpack()

    async def whole(self) -> tuple[dict[str, Any], Ended]:
        """Release 1's form of `final_body`."""
        body, ending = await self.final_body()
        return body.unpack(), ending

    async def frames(self) -> AsyncGenerator[list[bytes]]:
        """Release 1's form of `stream`, with each frame in one piece."""
        async with aclosing(self.stream()) as runs:
            async for run in runs:
                yield [bytes(frame) for frame in run]

    async def _pages(self) -> AsyncIterator[list[Event]]:
        if self.log:
            yield list(self.log)
            return
        log = self.pool.read(self.job.id)
        while log.has_more:
            events = await log.read_page()
            if events and events[-1] is JOB_LOST:
                raise RequestError(JOB_LOST.message, status=404, code="not_found")
            yield events

    async def _renderer(self, *, streaming: bool) -> Renderer:
        make, tokenizer = DIALECTS[self.url].renderer, self.pool.model.card.tokenizer
        if self.job.num_choices <= _MOST_CHOICES_ON_THE_LOOP:
            return make(self.job, self.view, tokenizer, streaming=streaming)
        return await asyncio.to_thread(make, self.job, self.view, tokenizer, streaming=streaming)

    async def _body(self, renderer: Renderer, status: Status) -> Packed:
        if self.job.num_choices <= _MOST_CHOICES_ON_THE_LOOP:
            return renderer.packed_body(status)
        return await asyncio.to_thread(renderer.packed_body, status)


async def _fold(renderer: Renderer, events: list[Event]) -> list[Frame]:
    if renderer.count_values(events) <= _MOST_VALUES_ON_THE_LOOP:
        return renderer.fold(events)
    return await asyncio.to_thread(renderer.fold, events)


def _text_of(events: list[Event]) -> list[Event]:
    return [
        msgspec.structs.replace(event, logprobs=None) if isinstance(event, Token) else event
        for event in events
        if not isinstance(event, Prefilled)
    ]
