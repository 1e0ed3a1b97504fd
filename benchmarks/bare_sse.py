"""The least that FastAPI can do to stream: ready bytes, one write for each, and no store."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

_FRAME = (
    b'data: {"id":"cmpl-' + b"0" * 46 + b'","object":"text_completion","created":1700000000,'
    b'"model":"HuggingFaceTB/SmolLM2-135M-Instruct","choices":[{"index":0,"text":" mill",'
    b'"logprobs":null,"finish_reason":null}]}\n\n'
)

app = FastAPI()


@app.post("/v1/completions")
async def complete(request: Request) -> StreamingResponse:
    count = (await request.json())["max_tokens"]

    async def frames() -> AsyncIterator[bytes]:
        for _ in range(count):
            await asyncio.sleep(0)  # the streams take turns, as those of a batch do
            yield _FRAME
        yield b"data: [DONE]\n\n"

    return StreamingResponse(frames(), media_type="text/event-stream")
