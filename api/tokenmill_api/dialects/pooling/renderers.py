"""Renders a job's log as embeddings, or as a ranking. A stream has one frame for each input."""

import struct
from collections.abc import Sequence
from typing import Any

from tokenmill.events import Ended, Event, Finished, Pooled, Prefilled, Token
from tokenmill.jobs import Status
from tokenmill_api.dialects.rendering import (
    DONE_FRAME,
    Frame,
    Packed,
    Renderer,
    ReplyView,
    data_frame,
    encode,
    failure_frame,
)

# Writing this much of a vector takes as long as writing a token.
_BYTES_PER_VALUE = 128


class EmbeddingView(ReplyView, frozen=True, kw_only=True):
    is_base64: bool = False


class RerankView(ReplyView, frozen=True, kw_only=True):
    top_n: int = 0
    documents: Sequence[str] = ()
    """Empty unless they are to be returned."""


class _PoolingRenderer(Renderer):
    def open(self) -> list[bytes]:
        return []

    def body(self, status: Status) -> dict[str, Any]:
        return self.packed_body(status).unpack()

    def count_values(self, events: Sequence[Event]) -> int:
        return sum(len(it.vector) // _BYTES_PER_VALUE + 1 for it in events if type(it) is Pooled)

    def _ended(self, event: Ended) -> Sequence[Frame]:
        failure = [] if event.status is Status.COMPLETED else [failure_frame(event)]
        return [*failure, DONE_FRAME] if self._makes_frames else []

    def _prefilled(self, event: Prefilled) -> Sequence[Frame]:
        return []

    def _token(self, event: Token) -> Sequence[Frame]:
        return []

    def _finished(self, event: Finished) -> Sequence[Frame]:
        return []

    def _about(self) -> dict[str, Any]:
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), self._num_prompt_tokens)
        return {"id": self.id, "model": self._job.model, **self._system_fingerprint, "usage": usage}


class EmbeddingRenderer(_PoolingRenderer):
    id_prefix = "embd-"
    view_type = EmbeddingView
    _view: EmbeddingView

    def _start(self) -> None:
        self._items: dict[int, bytes] = {}

    def packed_body(self, status: Status) -> Packed:
        items = [self._items[index] for index in sorted(self._items)]
        pieces = [piece for item in items for piece in (b",", item)][1:]
        return Packed([b'{"object":"list","data":[', *pieces, b"],", encode(self._about())[1:]])

    def _pooled(self, event: Pooled) -> Sequence[Frame]:
        vector = event.vector  # JSON has bytes as base64
        values = vector if self._view.is_base64 else struct.unpack(f"<{len(vector) // 4}f", vector)
        item = {"object": "embedding", "index": event.choice, "embedding": values}
        if self._keeps_body:
            self._items[event.choice] = encode(item)
        return [data_frame(item)] if self._makes_frames else []


class RerankRenderer(_PoolingRenderer):
    id_prefix = "rerank-"
    view_type = RerankView
    _view: RerankView

    def _start(self) -> None:
        self._results: list[dict[str, Any]] = []

    def packed_body(self, status: Status) -> Packed:
        ranked = sorted(self._results, key=lambda it: (-it["relevance_score"], it["index"]))
        return Packed([encode(self._about() | {"results": ranked[: self._view.top_n or None]})])

    def _pooled(self, event: Pooled) -> Sequence[Frame]:
        result = {"index": event.choice, "relevance_score": struct.unpack("<f", event.vector)[0]}
        if self._view.documents:
            result["document"] = {"text": self._view.documents[event.choice]}
        self._results.append(result)
        return [data_frame(result)] if self._makes_frames else []
