"""vLLM's wire format with no model behind it, at a steady pace.

    python -m benchmarks.scripted_engine PORT STEP_SECONDS

Each stream gets one token a step, as an event and a packet of its own, which is the most work that
an engine can give its sidecar.
"""

import asyncio
import itertools
import json
import sys

import uvloop
from aiohttp import web

from harness import MODEL
from harness.stand_ins.options import Options
from harness.stand_ins.vllm import VllmStandIn
from tokenmill.catalog import open_model

STREAMS = 256


def _event(token_id: int, finish_reason: str | None = None) -> bytes:
    choice = {"index": 0, "text": " word", "logprobs": None, "finish_reason": finish_reason}
    choice |= {"stop_reason": None, "prompt_token_ids": None, "token_ids": [token_id]}
    head = {"id": "cmpl-" + "0" * 16, "object": "text_completion", "created": 10**9, "model": MODEL}
    return f"data: {json.dumps(head | {'choices': [choice]})}\n\n".encode()


class ScriptedEngine(VllmStandIn):
    def __init__(self) -> None:
        super().__init__(open_model(MODEL), Options(max_sequences=STREAMS, context=4096))
        self._tokens_left: dict[asyncio.Transport, int] = {}
        self._ends: dict[asyncio.Transport, asyncio.Event] = {}

    async def run(self, port: int, step_seconds: float) -> None:
        events = [b"%x\r\n%b\r\n" % (len(each), each) for each in map(_event, range(1000, 2000))]
        loop = asyncio.get_running_loop()
        async with self.serve(port):
            due = loop.time()
            for event in itertools.cycle(events):
                for transport, left in self._tokens_left.items():
                    if left and not transport.is_closing():
                        transport.write(event)
                        self._tokens_left[transport] -= 1
                    else:
                        self._ends[transport].set()
                due = max(due + step_seconds, loop.time() - 0.1)
                await asyncio.sleep(due - loop.time())

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body, transport = await request.json(), request.transport
        if not (body["ignore_eos"] and transport):  # the worker's checks at start
            return await super()._complete(request)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        self._tokens_left[transport], self._ends[transport] = (
            body["max_tokens"] - 1,
            asyncio.Event(),
        )
        try:
            await self._ends[transport].wait()
        finally:
            del self._tokens_left[transport], self._ends[transport]
        await response.write(_event(1000, "length") + b"data: [DONE]\n\n")
        return response


if __name__ == "__main__":
    uvloop.run(ScriptedEngine().run(int(sys.argv[1]), float(sys.argv[2])))
