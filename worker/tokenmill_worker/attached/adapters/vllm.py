"""vLLM, through /v1/completions."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import msgspec

from tokenmill.engines import LONG_BIAS
from tokenmill.events import Logprobs
from tokenmill.grammar import lark_of
from tokenmill_worker.attached.adapter import Adapter, Call, Chunk, Description, make_logprobs
from tokenmill_worker.attached.adapters.completions import ROUTE, Completion, stream_completion
from tokenmill_worker.attached.client import EngineError

_ID_PREFIX = len("token_id:")


class _Model(msgspec.Struct):
    root: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float]]


class _Score(msgspec.Struct):
    logprob: float | None
    rank: int | None = None


class _Choice(msgspec.Struct):
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    prompt_logprobs: list[dict[int, _Score] | None] | None = None


_EVENTS = msgspec.json.Decoder(Completion[_Choice])


class Vllm(Adapter):
    # Its GPU runner does not refuse longer lists, but fails with them.
    max_allowed = 1024
    max_bias = LONG_BIAS
    advice: ClassVar[Mapping[str, str]] = {
        "logprobs:reshaped": "start it with --logprobs-mode raw_logprobs"
    }

    async def identify(self) -> str:
        await self.client.ping("/health")
        return (await self._model()).root

    async def describe(self) -> Description:
        # With data parallelism there is one cache for each replica.
        caches = [each.labels for each in await self._metrics("vllm:cache_config_info")]
        return Description(
            version=(await self.client.get("/version", dict[str, Any])).get("version", ""),
            context_length=(await self._model()).max_model_len,
            max_sequences=None,
            cache_tokens=sum(map(_cache_tokens, caches)) or None,
        )

    async def count_requests(self) -> int | None:
        samples = await self._metrics("vllm:num_requests_running")
        return int(sum(each.value for each in samples)) if samples else None

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        reply = await self.client.post("/detokenize", {"tokens": token_ids}, dict[str, Any])
        return str(reply.get("prompt"))

    def generate(self, call: Call) -> AsyncGenerator[Chunk]:
        return stream_completion(self.client, _body(call), _EVENTS, partial(_chunk, call.logprobs))

    async def score(self, call: Call) -> list[Logprobs]:
        body = _body(call) | {"logprobs": None, "prompt_logprobs": call.logprobs}
        reply = await self.client.post(ROUTE, body, Completion[_Choice])
        rows = (reply.choices and reply.choices[0].prompt_logprobs) or []
        return [
            make_logprobs(
                row[token_id].logprob,
                ((other, score.logprob) for other, score in row.items()),
                call.logprobs or 0,
                row[token_id].rank,
            )
            for token_id, row in zip(call.prompt, rows, strict=False)
            if row and token_id in row
        ]

    async def _model(self) -> _Model:
        """LoRA adapters are listed after it."""
        if models := (await self.client.get("/v1/models", _Models)).data:
            return models[0]
        raise EngineError("it lists no model")

    async def _metrics(self, name: str) -> list[Any]:
        try:
            return await self.client.metrics("/metrics", name)
        except EngineError as error:
            if error.status != 404:
                raise
            return []


def _body(call: Call) -> dict[str, Any]:
    # It masks before it takes even raw logprobs.
    lark = lark_of(call.grammar) if call.grammar and call.logprobs is None else None
    return {
        "prompt": call.prompt,
        "max_tokens": call.max_tokens,
        "temperature": call.temperature,
        "top_k": call.top_k,
        "top_p": call.top_p,
        "min_p": call.min_p,
        "seed": call.seed,
        "repetition_penalty": call.repetition_penalty,
        "presence_penalty": call.presence_penalty,
        "frequency_penalty": call.frequency_penalty,
        "logit_bias": call.bias or None,
        "allowed_token_ids": call.allowed or None,
        "structured_outputs": {"grammar": lark} if lark else None,
        "ignore_eos": call.ignore_eos,
        "logprobs": call.logprobs,
        "cache_salt": call.salt or None,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def _chunk(num_alternatives: int | None, choice: _Choice) -> Chunk:
    logprobs = []
    if num_alternatives is not None and (given := choice.logprobs):
        logprobs = [
            make_logprobs(own, [(int(k[_ID_PREFIX:]), v) for k, v in top.items()], num_alternatives)
            for own, top in zip(given.token_logprobs, given.top_logprobs, strict=True)
        ]
    return Chunk(choice.token_ids or (), logprobs, None, choice.finish_reason is not None)


def _cache_tokens(labels: Mapping[str, str]) -> int:
    """Older releases state only the blocks, which overstate what a hybrid model can hold."""
    tokens, blocks, size = (
        int(value) if (value := labels.get(name, "")).isdecimal() else 0
        for name in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")
    )
    return tokens or blocks * size
