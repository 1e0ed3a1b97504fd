"""vLLM 0.36's /v1/completions, for one prompt of ids, and the routes around it."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from http import HTTPStatus
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from harness.stand_ins.engine import BLOCK_SIZE, GenerationFailed
from harness.stand_ins.options import Flaw
from harness.stand_ins.sampler import Rules, Sampling, Token, scores_of
from harness.stand_ins.server import Json, Rejected, StandIn, parse, reply, send_events

_MAX_BIAS = 100.0
_MAX_LISTED_IDS = 1024
_LOWEST_LOGPROB = -9999.0

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_NumLogprobs = Annotated[int, Meta(ge=0, le=20)]


class _StreamOptions(Struct):
    include_usage: bool = False


class _Structure(Struct):
    grammar: str


class _Body(Struct):
    """Unknown fields are ignored. The defaults are such as a generation_config.json sets."""

    prompt: Annotated[list[int], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1)] = 16
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.7
    top_k: Annotated[int, Meta(ge=-1)] = 20
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.8
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.1
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None
    structured_outputs: _Structure | None = None
    ignore_eos: bool = False
    logprobs: _NumLogprobs | None = None
    prompt_logprobs: _NumLogprobs | None = None
    cache_salt: Annotated[str, Meta(pattern=r"^[^@/\\]{1,128}$")] | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class _Tokens(Struct):
    tokens: list[int]


class VllmStandIn(StandIn):
    """As its CPU build runs with --enable-prompt-tokens-details and the guidance backend."""

    rules = Rules(scales_bias=True, repetition_counts_prompt=True, seeds_by_position=False)

    def _routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.get("/version", self._version),
            web.get("/metrics", self._metrics),
            web.get("/v1/models", self._models),
            web.post("/detokenize", self._detokenize),
            web.post("/v1/completions", self._complete),
        ]

    def _needs_key(self, path: str) -> bool:
        return path.startswith("/v1")

    def _error(self, message: str, status: int) -> Json:
        kind = HTTPStatus(status).phrase.replace(" ", "")
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}

    async def _version(self, request: web.Request) -> web.Response:
        return reply({"version": "0.36.0"})

    async def _models(self, request: web.Request) -> web.Response:
        model = {"id": self.name, "root": self.name, "max_model_len": self.options.context}
        return reply({"object": "list", "data": [model]})

    async def _metrics(self, request: web.Request) -> web.Response:
        num_blocks = self.options.max_sequences * -(-self.options.context // BLOCK_SIZE)
        cache = f'block_size="{BLOCK_SIZE}",engine="0",num_gpu_blocks="{num_blocks}"'
        return web.Response(
            text="# TYPE vllm:num_requests_running gauge\n"
            f'vllm:num_requests_running{{engine="0"}} {self.engine.num_running:.1f}\n'
            "# TYPE vllm:cache_config_info gauge\n"
            f"vllm:cache_config_info{{{cache}}} 1.0\n"
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        token_ids = parse(await request.json(), _Tokens).tokens
        return reply({"prompt": self.engine.detokenize(token_ids)})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await self._admit(request, _Body)
        sampling = self._sampling(body)
        if body.stream:
            return await send_events(request, self._events(body, sampling))
        num_cached = self.engine.cache(body.prompt, body.cache_salt)
        try:
            tokens = [token async for token in self._generate(sampling)]
        except GenerationFailed as error:
            raise Rejected(str(error), 500) from None
        choice = self._choice(body, tokens) | {"prompt_logprobs": self._prompt_logprobs(body)}
        return reply({"choices": [choice], "usage": _usage(body, len(tokens), num_cached)})

    def _sampling(self, body: _Body) -> Sampling:
        bias, allowed = body.logit_bias or {}, body.allowed_token_ids or []
        if body.stream_options and not body.stream:
            raise Rejected("stream_options needs stream.")
        if body.prompt_logprobs and body.stream:
            raise Rejected("prompt_logprobs cannot be streamed.")
        if (total := len(body.prompt) + body.max_tokens) > self.options.context:
            limit = self.options.context
            raise Rejected(f"This model's maximum context length is {limit} tokens, not {total}.")
        self._check_ids("prompt", body.prompt)
        self._check_ids("logit_bias", bias)
        self._check_ids("allowed_token_ids", allowed)
        self._check_bias(bool(bias), body.min_p)
        structure = body.structured_outputs
        return Sampling(
            prompt=body.prompt,
            max_tokens=body.max_tokens,
            temperature=body.temperature,
            top_k=body.top_k,
            top_p=body.top_p,
            min_p=body.min_p,
            seed=body.seed,
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            stop_ids=frozenset() if body.ignore_eos else self.card.eos_token_ids,
            bias={each: max(-_MAX_BIAS, min(value, _MAX_BIAS)) for each, value in bias.items()},
            allowed=allowed,
            matcher=self._compile(structure.grammar) if structure else None,
        )

    def _generate(self, sampling: Sampling) -> AsyncGenerator[Token]:
        if max(len(sampling.bias), len(sampling.allowed)) > _MAX_LISTED_IDS:
            raise GenerationFailed("Too many token ids.")  # the GPU runner notices only now
        return self.engine.generate(sampling)

    async def _events(self, body: _Body, sampling: Sampling) -> AsyncGenerator[Json]:
        num_cached, count = self.engine.cache(body.prompt, body.cache_salt), 0
        try:
            async with aclosing(self._generate(sampling)) as tokens:
                async for token in tokens:
                    choice = self._choice(body, [token])
                    if body.return_token_ids and not count:
                        choice["prompt_token_ids"] = body.prompt
                    count += 1
                    yield {"choices": [choice]}
        except GenerationFailed as error:
            yield self._error(str(error), 500)
            return
        if body.stream_options and body.stream_options.include_usage:
            yield {"choices": [], "usage": _usage(body, count, num_cached)}

    def _choice(self, body: _Body, tokens: Sequence[Token]) -> Json:
        sent = [token for token in tokens if not self.engine.is_dropped(token.id)]
        token_ids = [token.id for token in sent]
        return {
            "index": 0,
            "text": self.engine.detokenize(token_ids, skip_special_tokens=True),
            "token_ids": token_ids if body.return_token_ids else None,
            "logprobs": self._logprobs(body, sent),
            "finish_reason": tokens[-1].finish_reason,
        }

    def _logprobs(self, body: _Body, tokens: Sequence[Token]) -> Json | None:
        if body.logprobs is None or Flaw.NO_LOGPROBS in self.flaws:
            return None

        def name(token_id: int) -> str:
            by_id = body.return_tokens_as_token_ids
            return f"token_id:{token_id}" if by_id else self.engine.detokenize([token_id])

        found: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
        for token in tokens:
            is_processed = Flaw.PROCESSED_LOGPROBS in self.flaws
            logits = token.adjusted / (body.temperature or 1) if is_processed else token.raw
            own, _, top = scores_of(logits, token.id, body.logprobs)
            listed = {name(k): max(v, _LOWEST_LOGPROB) for k, v in ({token.id: own} | top).items()}
            found["tokens"].append(name(token.id))
            found["token_logprobs"].append(max(own, _LOWEST_LOGPROB))
            found["top_logprobs"].append(listed)
        return found

    def _prompt_logprobs(self, body: _Body) -> list[dict[int, Json] | None] | None:
        if body.prompt_logprobs is None or Flaw.NO_LOGPROBS in self.flaws:
            return None
        rows: list[dict[int, Json] | None] = [None]
        for place, token_id in enumerate(body.prompt[1:], 1):
            logits = self.model.logits(body.prompt[:place])
            own, rank, top = scores_of(logits, token_id, body.prompt_logprobs)
            row = {each: {"logprob": top[each], "rank": n} for n, each in enumerate(top, 1)}
            rows.append({token_id: {"logprob": own, "rank": rank}} | row)
        return rows


def _usage(body: _Body, num_tokens: int, num_cached: int) -> Json:
    return {
        "prompt_tokens": len(body.prompt),
        "completion_tokens": num_tokens,
        "total_tokens": len(body.prompt) + num_tokens,
        "prompt_tokens_details": {"cached_tokens": num_cached},
    }
