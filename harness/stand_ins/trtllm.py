"""trtllm-serve's /v1/completions, for one prompt of ids, and the routes around it."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from harness.stand_ins.engine import GenerationFailed
from harness.stand_ins.sampler import Rules, Sampling, Token
from harness.stand_ins.server import Json, Rejected, StandIn, reply, send_events


class _StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool = True


class _Body(Struct, forbid_unknown_fields=True):
    """Without logprobs and grammars. The defaults are such as a generation_config.json sets."""

    model: str
    prompt: Annotated[list[int], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0)] = 0.7
    top_k: Annotated[int, Meta(ge=0)] = 20
    top_p: Annotated[float, Meta(ge=0, le=1)] = 0.8
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: int | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    prompt_ignore_length: int = 0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    stream: bool = False
    stream_options: _StreamOptions | None = None


class TrtLlmStandIn(StandIn):
    """It reports no load, so a test reads `engine.num_running`."""

    rules = Rules(scales_bias=True, repetition_counts_prompt=True, seeds_by_position=False)
    version = "1.4.0rc4"

    def _routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/version", self._version),
            web.get("/server_info", self._server_info),
            web.get("/v1/models", self._models),
            web.post("/v1/completions", self._complete),
        ]

    def _needs_key(self, path: str) -> bool:
        """trtllm-serve checks none. A proxy in front of it would guard every route."""
        return True

    def _error(self, message: str, status: int) -> Json:
        return {"object": "error", "message": message, "type": "BadRequestError", "code": status}

    async def _version(self, request: web.Request) -> web.Response:
        return reply({"version": self.version})

    async def _server_info(self, request: web.Request) -> web.Response:
        return reply({"disaggregated_params": {}, "max_batch_size": self.options.max_sequences})

    async def _models(self, request: web.Request) -> web.Response:
        return reply({"object": "list", "data": [{"id": self.name, "owned_by": "tensorrt_llm"}]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await self._admit(request, _Body)
        sampling = self._sampling(body)
        num_cached = self.engine.cache(body.prompt, None)
        if body.stream:
            return await send_events(request, self._events(body, sampling, num_cached))
        try:
            tokens = [token async for token in self.engine.generate(sampling)]
        except GenerationFailed as error:
            raise Rejected(f"Generation failed: {error}") from None  # a 400, though not the cause
        return reply({"choices": [self._choice(body, tokens)], "usage": _usage(body, num_cached)})

    def _sampling(self, body: _Body) -> Sampling:
        if body.stream_options and not body.stream:
            raise Rejected("stream_options needs stream.")
        if (room := self.options.context - len(body.prompt)) < 1:
            raise Rejected(f"The prompt fills the maximum context length, {self.options.context}.")
        self._check_ids("prompt", body.prompt)
        self._check_ids("logit_bias", body.logit_bias or {})
        self._check_bias(bool(body.logit_bias), body.min_p)
        return Sampling(
            prompt=body.prompt,
            max_tokens=min(body.max_tokens or room, room),
            temperature=body.temperature,
            top_k=body.top_k,
            top_p=body.top_p,
            min_p=body.min_p,
            seed=body.seed,
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            counts_from=min(body.prompt_ignore_length, len(body.prompt)),
            stop_ids=frozenset() if body.ignore_eos else self.card.eos_token_ids,
            bias=body.logit_bias or {},
        )

    async def _events(
        self, body: _Body, sampling: Sampling, num_cached: int
    ) -> AsyncGenerator[Json]:
        try:
            async with aclosing(self.engine.generate(sampling)) as tokens:
                async for token in tokens:
                    yield {"choices": [self._choice(body, [token])], "usage": None}
        except GenerationFailed as error:
            yield {"error": {"message": str(error), "type": "server_error", "code": None}}
            return
        if body.stream_options and body.stream_options.include_usage:
            yield {"choices": [], "usage": _usage(body, num_cached)}

    def _choice(self, body: _Body, tokens: Sequence[Token]) -> Json:
        """Every EOS id is taken for a stop word, as all but the tokenizer's own are."""
        reason = tokens[-1].finish_reason
        is_cut = reason == "stop" and not body.include_stop_str_in_output
        kept = tokens[:-1] if is_cut else tokens
        token_ids = [token.id for token in kept if not self.engine.is_dropped(token.id)]
        text = self.engine.detokenize(token_ids, skip_special_tokens=body.skip_special_tokens)
        return {
            "index": 0,
            "text": text if body.detokenize else "",
            "token_ids": None if body.detokenize else token_ids,
            "finish_reason": reason,
        }


def _usage(body: _Body, num_cached: int) -> Json:
    details = {"cached_tokens": num_cached}
    return {"prompt_tokens": len(body.prompt), "prompt_tokens_details": details}
