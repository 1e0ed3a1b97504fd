"""llama.cpp's vectors and scores, through /embedding. Its /rerank takes only text."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from tokenmill_worker.attached.client import EngineError, Refusal
from tokenmill_worker.attached.pooling.adapter import PoolingAdapter, TypedIds, Vector

_NOT_NORMALIZED = -1
_NOT_SUPPORTED = 501
_TOO_LONG = "too large to process"  # for --ubatch-size, with the status of a passing fault


class _Embedded(msgspec.Struct):
    index: int
    embedding: list[list[float | None]]


class LlamaCppPooling(PoolingAdapter):
    context_flags = "--ubatch-size, --batch-size and --ctx-size"

    async def check_task(self) -> None:
        """/embedding answers alike for both tasks, but /rerank only for its own."""
        try:
            await self._client.post("/rerank", {"query": "a", "documents": ["a"]}, dict[str, Any])
        except EngineError as error:
            if error.status != _NOT_SUPPORTED or self.pooler.task == "rerank":
                raise
        else:
            if self.pooler.task == "embed":
                raise EngineError("it gives scores, and not vectors")

    async def _pool(self, inputs: Sequence[TypedIds]) -> list[Vector]:
        body = {"input": [each.token_ids for each in inputs], "embd_normalize": _NOT_NORMALIZED}
        try:
            replies = await self._client.post("/embedding", body, list[_Embedded])
        except EngineError as error:
            if _TOO_LONG in str(error):
                raise Refusal(str(error), error.status) from None
            raise
        if any(len(each.embedding) != 1 for each in replies):
            raise EngineError("it gives a vector for each token")
        # A score comes in a row as wide as the network, whose other values mean nothing.
        width = 1 if self.pooler.task == "rerank" else None
        replies.sort(key=lambda each: each.index)
        return [np.array(each.embedding[0][:width], np.float32) for each in replies]
