"""vLLM's vectors and scores, through /pooling.

That takes no token types, so a pair that has them goes to /score, which takes only text.
"""

import secrets
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from tokenmill_worker.attached.client import Refusal
from tokenmill_worker.attached.pooling.adapter import PoolingAdapter, TypedIds, Vector


class _Pooled(msgspec.Struct):
    data: bytes


class _Vectors(msgspec.Struct):
    data: list[_Pooled]


class _Scored(msgspec.Struct):
    score: float | None


class _Usage(msgspec.Struct):
    prompt_tokens: int


class _Scores(msgspec.Struct):
    data: list[_Scored]
    usage: _Usage


class VllmPooling(PoolingAdapter):
    context_flags = "--max-model-len"

    async def check_task(self) -> None:
        """Every call names its task, and is refused if that is not the server's."""

    async def _pool(self, inputs: Sequence[TypedIds]) -> list[Vector]:
        is_typed = [self.frame.has_types and start < len(ids) for ids, start in inputs]
        if not any(is_typed):
            return await self._pool_ids(inputs)
        if all(is_typed):
            return await self._score_texts(inputs)
        return [vector for each in inputs for vector in await self._pool([each])]

    async def _pool_ids(self, inputs: Sequence[TypedIds]) -> list[Vector]:
        body = _options() | {
            "task": "embed" if self.pooler.task == "embed" else "classify",
            "input": [each.token_ids for each in inputs],
            "add_special_tokens": False,
            "encoding_format": "base64",
            "embed_dtype": "float32",
            "endianness": "little",
        }
        reply = await self._client.post("/pooling", body, _Vectors)
        return [np.frombuffer(each.data, "<f4") for each in reply.data]

    async def _score_texts(self, inputs: Sequence[TypedIds]) -> list[Vector]:
        queries, documents = zip(*map(self._texts, inputs), strict=True)
        body = _options() | {"text_1": queries, "text_2": documents}
        reply = await self._client.post("/score", body, _Scores)
        theirs, ours = reply.usage.prompt_tokens, sum(len(each.token_ids) for each in inputs)
        if theirs != ours:
            raise Refusal(f"it reads {theirs} tokens in pairs of {ours}")
        return [np.array([each.score], np.float32) for each in reply.data]

    def _texts(self, pair: TypedIds) -> list[str]:
        """Two that the tokenizer turns into the very same ids."""
        # With an empty document, transformers would leave out the pair's last token.
        texts = [self._tokenizer.decode(part) or " " for part in self.frame.split(*pair)]
        parts = [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        if self.join(*parts) != pair:
            raise Refusal("it takes a pair only as text, and no text gives just these token ids")
        return texts


def _options() -> dict[str, Any]:
    # A call holds inputs of several tenants, so it must find no prefix that another has cached.
    return {"use_activation": False, "cache_salt": secrets.token_hex(16)}
