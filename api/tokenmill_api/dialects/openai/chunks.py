"""The envelope that chat and completions share: chunks of choices, then usage, then [DONE]."""

from abc import abstractmethod
from typing import Any, ClassVar

import msgspec

from tokenmill.events import Ended
from tokenmill.jobs import Status
from tokenmill_api.dialects.openai.rendering import TokenRenderer, TokenView
from tokenmill_api.dialects.rendering import (
    DONE_FRAME,
    Packed,
    Usage,
    encode,
    failure_frame,
    pack,
)


class ChunkView(TokenView, frozen=True, kw_only=True):
    include_usage: bool = False
    continuous_usage: bool = False
    echo: list[str | None] = msgspec.field(default_factory=list)
    """For each prompt, the text to put before the reply. None is the prompt's tokens, decoded."""


class ChunkRenderer(TokenRenderer):
    view_type = ChunkView
    _view: ChunkView
    body_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def _start(self) -> None:
        super()._start()
        self._head = self._chunk_head()
        self._tail = b'],"usage":null}\n\n' if self._view.include_usage else b"]}\n\n"
        self._is_text_enough = not (
            self._job.params.logprobs is not None
            or self._view.return_token_ids
            or self._view.continuous_usage
        )
        """A token's chunk differs from the next only in its text."""

    @abstractmethod
    def _abandon(self) -> list[bytes]:
        """Releases what unfinished choices hold back."""

    def _name_weights(self, weights: str) -> None:
        super()._name_weights(weights)
        self._head = self._chunk_head()

    def _chunk_head(self) -> bytes:
        return b'data: %b,"choices":[' % encode(self._envelope(self.chunk_object))[:-1]

    def _ended(self, event: Ended) -> list[bytes]:
        frames = self._abandon()
        if not self._makes_frames:
            return []
        if event.status is not Status.COMPLETED:
            frames.append(failure_frame(event))
        elif self._view.include_usage:
            frames.append(b'%b],"usage":%b}\n\n' % (self._head, encode(self._usage())))
        return [*frames, DONE_FRAME]

    def _chunk(self, choice: dict[str, Any], **fields: Any) -> list[bytes]:
        if not self._makes_frames:
            return []
        if self._view.continuous_usage:
            fields["usage"] = self._usage()
        tail = b"],%b\n\n" % encode(fields)[1:] if fields else self._tail
        return [self._head + encode(choice) + tail]

    def _packed_chunk(self, choice: dict[str, Any], **fields: Any) -> list[Packed]:
        """As `_chunk`, for one about a whole prompt, whose parts may be packed."""
        if not self._makes_frames:
            return []
        if self._view.continuous_usage:
            fields["usage"] = self._usage()
        first, *rest = pack(fields).pieces()
        tail = [b"],", first[1:], *rest, b"\n\n"] if fields else [self._tail]
        return [Packed([self._head, *pack(choice).pieces(), *tail])]

    def _shows_prompts(self) -> bool:
        return bool(self._view.echo) or super()._shows_prompts()

    def _whole(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._envelope(self.body_object) | {"choices": choices, "usage": self._usage()}

    def _envelope(self, kind: str) -> dict[str, Any]:
        job = self._job
        about = {"id": self.id, "object": kind, "created": int(job.created_at), "model": job.model}
        return about | self._system_fingerprint

    def _usage(self) -> dict[str, Any]:
        return self._spell_usage(self.usage())

    def _spell_usage(self, usage: Usage) -> dict[str, Any]:
        return {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.input_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
