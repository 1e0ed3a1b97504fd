"""Decides that an engine is lost: dead, frozen, stuck, or serving another model."""

import asyncio
from concurrent.futures import Future

from tokenmill_worker.attached.adapter import Adapter
from tokenmill_worker.attached.client import EngineError, OpenStream

_POLL_SECONDS = 1.0
_SECOND_TRY_SECONDS = 0.1
_TICK_SECONDS = 0.25


class Monitor:
    """Lives on the engine's event loop."""

    def __init__(
        self, adapter: Adapter, model: str, *, silence_seconds: float, stall_seconds: float
    ) -> None:
        """An engine may answer nothing at all for the first time, and no call for the second."""
        self.lost: Future[str] = Future()
        self._adapter = adapter
        self._model = model
        self._silence_seconds = silence_seconds
        self._stall_seconds = stall_seconds
        self._num_answers = 0
        self._check: asyncio.Task[None] | None = None

    async def run(self) -> None:
        await asyncio.gather(self._poll(), self._watch())

    async def confirm(self) -> None:
        """Returns if the engine is there, and else never. Callers at one time share one request."""
        if self._check is None or self._check.done():
            self._check = asyncio.create_task(self._ask())
        await asyncio.shield(self._check)
        if self.lost.done():
            await asyncio.Event().wait()

    async def _ask(self) -> None:
        try:
            try:
                model = await self._adapter.identify()
            except EngineError:
                await asyncio.sleep(_SECOND_TRY_SECONDS)
                model = await self._adapter.identify()
        except EngineError as error:
            self._lose(str(error))
        else:
            self._num_answers += 1
            if model != self._model:
                self._lose(f"it now serves {model}")

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self.confirm()

    async def _watch(self) -> None:
        # Counts its own wake-ups, not the clock, so that a frozen worker does not blame its engine.
        client, silent, stalled = self._adapter.client, 0.0, 0.0
        streams: dict[tuple[OpenStream, int], float] = {}
        while not self.lost.done():
            answers, reads = self._num_answers, client.num_reads
            await asyncio.sleep(_TICK_SECONDS)
            is_moving = client.num_reads > reads
            silent = 0.0 if is_moving or self._num_answers > answers else silent + _TICK_SECONDS
            stalled = 0.0 if is_moving or not client.num_open else stalled + _TICK_SECONDS
            if silent >= self._silence_seconds + _POLL_SECONDS:
                self._lose(f"it has not answered for {self._silence_seconds:g} s (--lease-seconds)")
            elif stalled >= self._stall_seconds:
                self._lose(f"it has sent no token for {self._stall_seconds:g} s (--stall-seconds)")
            # One that has yet to begin may be waiting its turn, which hanging up would lose.
            marks = [(stream, stream.num_reads) for stream in client.streams if stream.num_reads]
            streams = {mark: streams.get(mark, 0.0) + _TICK_SECONDS for mark in marks}
            for (stream, _), seconds in streams.items():
                if is_moving and seconds >= self._stall_seconds:
                    stream.response.close()

    def _lose(self, cause: str) -> None:
        if not self.lost.done():
            self.lost.set_result(cause)
