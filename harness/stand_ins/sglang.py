"""SGLang 1.0.1's /generate, for one prompt of ids, and the routes around it."""

import json
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from aiohttp import web
from llguidance import LLMatcher
from msgspec import Meta, Struct, field

from harness.stand_ins.engine import GenerationFailed
from harness.stand_ins.model import Logits
from harness.stand_ins.options import Flaw
from harness.stand_ins.sampler import Rules, Sampling, scores_of
from harness.stand_ins.server import Json, Rejected, StandIn, parse, reply, send_events
from tokenmill.grammar import json_grammar

_VERSION = "1.0.1"
_PROMPT_MARGIN = 6  # the longest prompt is so much shorter than the context
_SEED_IF_DETERMINISTIC = 42

_Penalty = Annotated[float, Meta(ge=-2, le=2)]


class _Params(Struct, forbid_unknown_fields=True):
    """The defaults are such as --preferred-sampling-params sets."""

    max_new_tokens: Annotated[int, Meta(ge=1)] = 128
    min_new_tokens: Annotated[int, Meta(ge=0, le=0)] = 0
    n: Annotated[int, Meta(ge=1, le=1)] = 1
    temperature: Annotated[float, Meta(ge=0)] = 0.7
    top_k: Annotated[int, Meta(ge=-1)] = 20
    top_p: Annotated[float, Meta(gt=0, le=1)] = 0.8
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    sampling_seed: int | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] = 1.1
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[int, float] | None = None
    json_schema: str | None = None
    ebnf: str | None = None
    ignore_eos: bool = False
    stop: None = None
    stop_regex: None = None
    stop_token_ids: list[int] | None = None


class _Body(Struct):
    input_ids: Annotated[list[int], Meta(min_length=1)]
    sampling_params: _Params = field(default_factory=_Params)
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: Annotated[int, Meta(ge=0)] = 0
    cache_salt: str | None = None


class _Tokens(Struct):
    tokens: list[int]
    skip_special_tokens: bool = True


class _Aborted(Rejected):
    """By the scheduler, which ends the request where the HTTP side would raise an error."""


class SglangStandIn(StandIn):
    """Its logprobs are always processed ones, and llguidance plays the part of xgrammar."""

    rules = Rules(scales_bias=False, repetition_counts_prompt=False, seeds_by_position=True)

    def _routes(self) -> list[web.RouteDef]:
        return [
            web.get("/ready", self._health),
            web.get("/model_info", self._model_info),
            web.get("/server_info", self._server_info),
            web.get("/v1/loads", self._loads),
            web.post("/detokenize", self._detokenize),
            web.post("/generate", self._generate),
        ]

    def _needs_key(self, path: str) -> bool:
        return path != "/ready"

    def _error(self, message: str, status: int) -> Json:
        return {"error": {"message": message}}

    async def _model_info(self, request: web.Request) -> web.Response:
        return reply({"model_path": self.name, "weight_version": "default"})

    async def _server_info(self, request: web.Request) -> web.Response:
        return reply(
            {
                "version": _VERSION,
                "context_length": None,  # the flag, and not the model's
                "max_req_len": self.options.context,
                "max_req_input_len": self.options.context - _PROMPT_MARGIN,
                "max_total_num_tokens": self.options.context * self.options.max_sequences,
                "page_size": 1,
                "grammar_backend": self.options.grammar_backend,
                "enable_deterministic_inference": self.options.deterministic,
            }
        )

    async def _loads(self, request: web.Request) -> web.Response:
        load = {
            "dp_rank": 0,
            "num_running_reqs": self.engine.num_running,
            "max_running_requests": self.options.max_sequences,
            "max_total_num_tokens": self.options.context * self.options.max_sequences,
        }
        return reply({"version": _VERSION, "loads": [load]})

    async def _detokenize(self, request: web.Request) -> web.Response:
        body = parse(await request.json(), _Tokens)
        self._check_ids("tokens", body.tokens)
        text = self.engine.detokenize(body.tokens, skip_special_tokens=body.skip_special_tokens)
        return reply({"text": text})

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body = await self._admit(request, _Body)
        if body.stream:
            return await send_events(request, self._events(body))
        try:
            return reply([each async for each in self._outputs(body, is_incremental=False)][-1])
        except GenerationFailed as error:
            raise Rejected(str(error), 500) from None

    async def _events(self, body: _Body) -> AsyncGenerator[Json]:
        """The status of 200 has gone out before any value is checked."""
        last: Json = {"output_ids": [], "meta_info": {"completion_tokens": 0}}
        try:
            async with aclosing(self._outputs(body, self.options.incremental)) as outputs:
                async for last in outputs:
                    yield last
        except (GenerationFailed, _Aborted) as error:
            status = error.status if isinstance(error, _Aborted) else 500
            reason = {"type": "abort", "message": str(error), "status_code": status}
            yield last | {"meta_info": last["meta_info"] | {"finish_reason": reason}}
        except Rejected as error:
            yield {"error": {"message": str(error), "type": "invalid_request_error", "code": 400}}

    async def _outputs(self, body: _Body, is_incremental: bool) -> AsyncGenerator[Json]:
        sampling, token_ids, count = self._sampling(body), list[int](), 0
        has_logprobs = body.return_logprob and Flaw.NO_LOGPROBS not in self.flaws
        meta: Json = {
            "id": uuid.uuid4().hex,
            "prompt_tokens": len(body.input_ids),
            "cached_tokens": self.engine.cache(body.input_ids, body.cache_salt),
        }
        if has_logprobs and body.logprob_start_len == 0:
            meta |= self._prompt_logprobs(body)
        scores: dict[str, list[object]] = {}
        async with aclosing(self.engine.generate(sampling)) as tokens:
            async for token in tokens:
                count += 1
                if is_incremental:
                    token_ids, scores = [], {}
                if not self.engine.is_dropped(token.id):
                    token_ids.append(token.id)
                if has_logprobs:
                    logits = token.adjusted / (sampling.temperature or 1)
                    _add_scores(scores, "output", logits, token.id, body.top_logprobs_num)
                reasons = {
                    "stop": {"type": "stop", "matched": token.id},
                    "length": {"type": "length", "length": count},
                }
                reason = reasons.get(token.finish_reason or "")
                progress = {"completion_tokens": count, "finish_reason": reason}
                yield {"output_ids": token_ids, "meta_info": meta | progress | scores}

    def _prompt_logprobs(self, body: _Body) -> Json:
        prompt = body.input_ids
        scores: dict[str, list[object]] = {"input_token_logprobs": [(None, prompt[0], None)]}
        if body.top_logprobs_num:
            scores["input_top_logprobs"] = [None]
        for place, token_id in enumerate(prompt[1:], 1):
            logits = self.model.logits(prompt[:place])
            _add_scores(scores, "input", logits, token_id, body.top_logprobs_num)
        return scores

    def _sampling(self, body: _Body) -> Sampling:
        params, context = body.sampling_params, self.options.context
        if len(body.input_ids) > context - _PROMPT_MARGIN:
            raise Rejected(f"The input is longer than {context - _PROMPT_MARGIN} tokens.")
        if len(body.input_ids) + params.max_new_tokens > context:
            raise Rejected(f"The request exceeds the maximum context length of {context} tokens.")
        if params.top_k == 0:
            raise Rejected("top_k must be -1 or at least 1.")
        self._check_ids("input_ids", body.input_ids)
        self._check_ids("logit_bias", params.logit_bias or {})
        self._check_bias(bool(params.logit_bias), params.min_p)
        seed = params.sampling_seed
        eos_ids = self.card.eos_token_ids | set(params.stop_token_ids or ())
        return Sampling(
            prompt=body.input_ids,
            max_tokens=params.max_new_tokens,
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            seed=_SEED_IF_DETERMINISTIC if seed is None and self.options.deterministic else seed,
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            stop_ids=frozenset() if params.ignore_eos else eos_ids,
            bias=params.logit_bias or {},
            matcher=self._matcher(params),
        )

    def _matcher(self, params: _Params) -> LLMatcher | None:
        backend = self.options.grammar_backend
        if not (params.ebnf or params.json_schema):
            return None
        if backend == "none" or (params.ebnf and backend != "llguidance"):
            raise _Aborted(f"Failed to compile the grammar with --grammar-backend {backend}.")
        try:
            return self._compile(params.ebnf or json_grammar(json.loads(params.json_schema or "")))
        except Rejected as error:
            raise _Aborted(str(error)) from None


def _add_scores(
    scores: dict[str, list[object]], side: str, logits: Logits, token_id: int, count: int
) -> None:
    own, _, top = scores_of(logits, token_id, count)
    scores.setdefault(f"{side}_token_logprobs", []).append((own, token_id, None))
    if count:
        row = [(logprob, each, None) for each, logprob in top.items()]
        scores.setdefault(f"{side}_top_logprobs", []).append(row)
