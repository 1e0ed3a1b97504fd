"""Decides that an engine is lost: dead, frozen, stuck, or serving another model."""

import asyncio
from concurrent.futures import Future
from contextlib import suppress

from tokenmill_worker.attached.adapter import Adapter
from tokenmill_worker.attached.client import EngineError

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
        self._stalled = 0.0
        self._check: asyncio.Task[None] | None = None

    async def run(self) -> None:
        await asyncio.gather(self._poll(), self._watch(), self._look_for_progress())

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
        client = self._adapter.client
        while True:
            reads = client.num_reads
            await asyncio.sleep(_POLL_SECONDS)
            if client.num_reads == reads:  # tokens are proof enough
                await self.confirm()

    async def _watch(self) -> None:
        # Counts its own wake-ups, not the clock, so that a frozen worker does not blame its engine.
        client, silent = self._adapter.client, 0.0
        while not self.lost.done():
            answers, reads = self._num_answers, client.num_reads
            await asyncio.sleep(_TICK_SECONDS)
            is_moving = client.num_reads > reads
            silent = 0.0 if is_moving or self._num_answers > answers else silent + _TICK_SECONDS
            is_waiting = client.num_open and not is_moving
            self._stalled = self._stalled + _TICK_SECONDS if is_waiting else 0.0
            if silent >= self._silence_seconds + _POLL_SECONDS:
                self._lose(f"it has not answered for {self._silence_seconds:g} s (--lease-seconds)")
            elif self._stalled >= self._stall_seconds:
                self._lose(f"it has sent no token for {self._stall_seconds:g} s (--stall-seconds)")

    async def _look_for_progress(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if self._stalled >= self._stall_seconds / 4:
                with suppress(EngineError):
                    before = await self._adapter.progress()
                    await asyncio.sleep(self._stall_seconds / 4)
                    if await self._adapter.progress() != before:
                        self._stalled = 0.0

    def _lose(self, cause: str) -> None:
        if not self.lost.done():
            self.lost.set_result(cause)
