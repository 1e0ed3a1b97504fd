"""The least that FastAPI can do to stream: ready bytes, one write for each, and no store."""

import asyncio
import time
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

_FRAME = (
    b'data: {"id":"cmpl-' + b"0" * 46 + b'","object":"text_completion","created":1700000000,'
    b'"model":"HuggingFaceTB/SmolLM2-135M-Instruct","choices":[{"index":0,"text":" mill",'
    b'"logprobs":null,"finish_reason":null}]}\n\n'
)

app = FastAPI()
_steps: list[asyncio.Task[None]] = []


async def _next_step(seconds: float) -> None:
    """The streams take turns, as those of a batch do. They share one timer, or have none."""
    if not seconds:
        return await asyncio.sleep(0)
    if not _steps or _steps[0].done():
        _steps[:] = [asyncio.create_task(asyncio.sleep(seconds - time.monotonic() % seconds))]
    return await _steps[0]


@app.post("/v1/completions")
async def complete(request: Request, step_seconds: float = 0) -> StreamingResponse:
    count = (await request.json())["max_tokens"]

    async def frames() -> AsyncIterator[bytes]:
        for _ in range(count):
            await _next_step(step_seconds)
            yield _FRAME
        yield b"data: [DONE]\n\n"

    return StreamingResponse(frames(), media_type="text/event-stream")
