"""TensorRT-LLM's trtllm-serve, through /v1/completions.

A call's grammar is left out: the server does not say whether it has a backend for one, or which.
"""

import asyncio
import math
import re
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, ClassVar

import msgspec

from tokenmill_worker.attached.adapter import Adapter, Call, Chunk, Description
from tokenmill_worker.attached.adapters.completions import ROUTE, Completion, stream_completion
from tokenmill_worker.attached.client import EngineError, Refusal

_OLDEST_VERSION = "1.3.0rc26"
_VERSION = re.compile(r"(\d+)\.(\d+)\.(\d+)(?:rc(\d+))?")
_MAX_BIAS = 100.0  # it refuses a larger one


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class _Version(msgspec.Struct):
    version: str


class _Server(msgspec.Struct):
    max_batch_size: int | None = None


class _Choice(msgspec.Struct):
    text: str = ""
    token_ids: list[int] | None = None
    finish_reason: str | None = None


_EVENTS = msgspec.json.Decoder(Completion[_Choice])


class TrtLlm(Adapter):
    advice: ClassVar[Mapping[str, str]] = {"seed": "use a release with a seed for each request"}

    async def identify(self) -> str:
        await self.client.ping("/health")
        if models := (await self.client.get("/v1/models", _Models)).data:
            return models[0].id
        raise EngineError("it lists no model")

    async def describe(self) -> Description:
        version = (await self.client.get("/version", _Version)).version
        if _order_of(version) < _order_of(_OLDEST_VERSION):
            raise Refusal(
                f"it is release {version}, and must be {_OLDEST_VERSION} or later: "
                "older ones may ignore penalties in silence, and fail on a bias"
            )
        return Description(
            version=version,
            context_length=None,
            max_sequences=(await self.client.get("/server_info", _Server)).max_batch_size,
            cache_tokens=None,
        )

    async def count_requests(self) -> int | None:
        """/metrics has only past iterations, if any, and reading it takes them from its owner."""
        return None

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """It has no route for this, so it is made to draw each token and to spell that.

        Such pieces do not add up to the whole text. If they are all ours, then so is the whole.
        """
        pieces = await asyncio.gather(*map(self._spell, token_ids))
        ours = [self._tokenizer.decode([each]) for each in token_ids]
        if list(map(_essence, pieces)) == list(map(_essence, ours)):
            return self._tokenizer.decode(token_ids)
        return "".join(pieces)

    def generate(self, call: Call) -> AsyncGenerator[Chunk]:
        return stream_completion(self.client, _body(call), _EVENTS, _chunk)

    async def _spell(self, token_id: int) -> str:
        prompt = self._tokenizer.encode("a", add_special_tokens=False)
        body = _body(Call(prompt=prompt, max_tokens=1, allowed=[token_id], ignore_eos=True))
        body |= {"detokenize": True, "skip_special_tokens": False}
        reply = await self.client.post(ROUTE, body, Completion[_Choice])
        return "".join(choice.text for choice in reply.choices)


def _chunk(choice: _Choice) -> Chunk:
    if (reason := choice.finish_reason) not in (None, "stop", "length"):
        raise EngineError(f"it ended the request: {reason}")
    return Chunk(choice.token_ids or (), is_last=reason is not None)


def _body(call: Call) -> dict[str, Any]:
    """It rejects a field that it does not know."""
    bias = _lifted_bias(call) if call.allowed else call.bias
    return {
        "model": "",  # required, but not looked at
        "prompt": call.prompt,
        "max_tokens": 1 if call.has_changing_lift else call.max_tokens,
        "temperature": call.temperature,
        "top_k": call.top_k,
        "top_p": call.top_p,
        "min_p": call.min_p,
        "seed": call.seed,
        "repetition_penalty": call.repetition_penalty,
        "presence_penalty": call.presence_penalty,
        "frequency_penalty": call.frequency_penalty,
        "prompt_ignore_length": len(call.prompt),  # for those last two only
        "logit_bias": {k: max(-_MAX_BIAS, min(v, _MAX_BIAS)) for k, v in bias.items()} or None,
        "ignore_eos": call.ignore_eos,
        "include_stop_str_in_output": True,  # or a model's second EOS id would be cut off
        "detokenize": False,
    }


def _lifted_bias(call: Call) -> Mapping[int, float]:
    """Lifts the allowed ids alike, as they are after the penalty, and as far as it permits."""
    seen = frozenset(call.prompt if call.repetition_penalty != 1 else ())
    scales = {each: call.repetition_penalty if each in seen else 1 for each in call.allowed}
    lift = min((_MAX_BIAS - call.bias.get(each, 0)) / scale for each, scale in scales.items())
    return {each: call.bias.get(each, 0) + lift * scale for each, scale in scales.items()}


def _order_of(version: str) -> tuple[float, ...]:
    """A release follows its candidates, and a build with no number is taken to be new."""
    match = _VERSION.match(version)
    return tuple(float(part or math.inf) for part in match.groups()) if match else (math.inf,)


def _essence(piece: str) -> str:
    """Decoders differ on a token's outer spaces, and on part of a character."""
    return piece.replace("\ufffd", "").strip()
