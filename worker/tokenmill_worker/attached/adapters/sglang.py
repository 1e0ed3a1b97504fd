"""SGLang, through /generate.

No request id is sent. SGLang aborts by the prefix of an id, and its own all have one width.
"""

import json
import secrets
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, ClassVar, TypeAlias

import msgspec

from tokenmill.events import Logprobs
from tokenmill.grammar import lark_of, schema_of
from tokenmill_worker.attached.adapter import Adapter, Call, Chunk, Description, make_logprobs
from tokenmill_worker.attached.client import EngineError

_AFTER_NAN = "NaN happened"  # reported as a stop string, behind an EOS that was never drawn

_Score: TypeAlias = tuple[float | None, int, str | None]


class _Model(msgspec.Struct):
    model_path: str
    weight_version: str | None = None


class _Server(msgspec.Struct):
    version: str = ""
    max_req_input_len: int | None = None
    max_total_num_tokens: int | None = None
    page_size: int | None = None
    grammar_backend: str | None = None
    enable_deterministic_inference: bool = False


class _Load(msgspec.Struct):
    num_running_reqs: int = 0
    max_running_requests: int = 0
    max_total_num_tokens: int = 0


class _Loads(msgspec.Struct):
    loads: list[_Load]


class _Finish(msgspec.Struct):
    type: str
    matched: Any = None
    message: str | None = None
    status_code: int | None = None


class _Meta(msgspec.Struct):
    completion_tokens: int = 0
    cached_tokens: int | None = None
    finish_reason: _Finish | None = None
    output_token_logprobs: list[_Score] = []
    output_top_logprobs: list[list[_Score] | None] = []


class _Event(msgspec.Struct):
    output_ids: list[int] = []
    meta_info: _Meta = msgspec.field(default_factory=_Meta)
    error: Any = None


class _PromptScores(msgspec.Struct):
    input_token_logprobs: list[_Score] = []
    input_top_logprobs: list[list[_Score] | None] = []


class _Scored(msgspec.Struct):
    meta_info: _PromptScores


_EVENTS = msgspec.json.Decoder(_Event)


class Sglang(Adapter):
    scales_bias = False
    advice: ClassVar[Mapping[str, str]] = {
        "seed": "with speculative decoding, start it with --enable-deterministic-inference"
    }

    _server = _Server()
    """Its settings, as `describe` last found them."""

    async def identify(self) -> str:
        await self.client.ping("/ready")  # /health draws a token, and takes at least a second
        model = await self.client.get("/model_info", _Model)
        return f"{model.model_path.rstrip('/')} (weights: {model.weight_version})"

    async def describe(self) -> Description:
        self._server = await self.client.get("/server_info", _Server)
        loads = await self._loads()
        return Description(
            version=self._server.version,
            context_length=_context_length(self._server),
            max_sequences=sum(each.max_running_requests for each in loads) or None,
            cache_tokens=sum(each.max_total_num_tokens for each in loads) or None,
        )

    async def count_requests(self) -> int | None:
        loads = await self._loads()
        return sum(each.num_running_reqs for each in loads) if loads else None

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        body = {"tokens": token_ids, "skip_special_tokens": False}
        return str((await self.client.post("/detokenize", body, dict[str, Any])).get("text"))

    async def generate(self, call: Call) -> AsyncGenerator[Chunk]:
        body, num_sent = self._body(call) | {"stream": True, "logprob_start_len": -1}, 0
        async with aclosing(self.client.stream("/generate", body, _EVENTS)) as events:
            async for event in events:
                self._check(event)
                chunk = _chunk(event, num_sent, call.logprobs)
                num_sent += len(chunk.token_ids)
                yield chunk

    async def score(self, call: Call) -> list[Logprobs]:
        plain = Call(prompt=call.prompt, max_tokens=1, logprobs=call.logprobs or 0, salt=call.salt)
        body = self._body(plain) | {"logprob_start_len": 0}
        found = (await self.client.post("/generate", body, _Scored)).meta_info
        own, alternatives = found.input_token_logprobs[1:], found.input_top_logprobs[1:]
        return _logprobs(own, alternatives, call.logprobs or 0)

    async def _loads(self) -> list[_Load]:
        """With data parallelism there is one for each replica."""
        return (await self.client.get("/v1/loads?include=core", _Loads)).loads

    def _check(self, event: _Event) -> None:
        """The ids in the event of an abort are not new."""
        if event.error:
            raise self.client.failure(event.error)
        if finish := event.meta_info.finish_reason:
            if finish.type == "abort":
                raise self.client.failure(finish.message or "it aborted", finish.status_code)
            if finish.matched == _AFTER_NAN:
                raise EngineError("its logits were NaN")

    def _body(self, call: Call) -> dict[str, Any]:
        seed = call.seed
        if seed is None and self._server.enable_deterministic_inference:
            seed = secrets.randbits(31)  # or else all requests would share one
        return {
            "input_ids": call.prompt,
            "sampling_params": self._constraint(call.grammar)
            | {
                "max_new_tokens": call.max_tokens,
                "min_new_tokens": 0,
                "n": 1,
                "temperature": call.temperature,
                "top_k": call.top_k or -1,
                "top_p": call.top_p,
                "min_p": call.min_p,
                "sampling_seed": seed,
                "repetition_penalty": call.repetition_penalty,
                "presence_penalty": call.presence_penalty,
                "frequency_penalty": call.frequency_penalty,
                "logit_bias": self._bias_with_allowed(call) or None,
                "ignore_eos": call.ignore_eos,
                "stop": None,
                "stop_regex": None,
                "stop_token_ids": None,
            },
            "return_logprob": call.logprobs is not None,
            "top_logprobs_num": call.logprobs or 0,
            "cache_salt": call.salt or None,
        }

    def _constraint(self, grammar: str | None) -> dict[str, Any]:
        if not grammar:
            return {}
        if self._server.grammar_backend == "llguidance":
            return {"ebnf": lark_of(grammar)}
        schema = schema_of(grammar) if self._server.grammar_backend == "xgrammar" else None
        return {"json_schema": json.dumps(schema)} if schema else {}


def _context_length(server: _Server) -> int | None:
    """A reply that is resumed for its last token must still pass as a prompt."""
    if server.max_req_input_len is None:
        return None
    longest = server.max_req_input_len + 1
    if server.max_total_num_tokens:  # it rounds a prompt up to a page, and keeps another free
        return min(longest, server.max_total_num_tokens - 2 * (server.page_size or 1))
    return longest


def _chunk(event: _Event, num_sent: int, num_alternatives: int | None) -> Chunk:
    """An event has all the ids so far, or with --incremental-streaming-output the new ones."""
    meta, total = event.meta_info, event.meta_info.completion_tokens
    # A list of all the ids can be ahead of the count that is sent with it.
    new = slice(num_sent, total) if len(event.output_ids) >= total else slice(None)
    token_ids, logprobs = event.output_ids[new], []
    if num_sent + len(token_ids) != total:
        raise EngineError(f"it sent {num_sent + len(token_ids)} token ids for {total} tokens")
    if num_alternatives is not None:
        own, alternatives = meta.output_token_logprobs[new], meta.output_top_logprobs[new]
        logprobs = _logprobs(own, alternatives, num_alternatives)
    return Chunk(token_ids, logprobs, meta.cached_tokens, meta.finish_reason is not None)


def _logprobs(
    own: Sequence[_Score], alternatives: Sequence[list[_Score] | None], count: int
) -> list[Logprobs]:
    """There are no lists of alternatives if none were asked for."""
    return [
        make_logprobs(logprob, [(token_id, value) for value, token_id, _ in row or ()], count)
        for (logprob, _, _), row in zip(own, alternatives or [None] * len(own), strict=False)
    ]
