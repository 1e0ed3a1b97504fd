"""Renders a job's log as a chat completion."""

from dataclasses import dataclass, field
from typing import Any

from tokenmill.events import Finished, Prefilled, Token
from tokenmill.jobs import Status
from tokenmill_api.dialects.openai.chunks import ChunkRenderer
from tokenmill_api.dialects.openai.packing import PackedList, PackedText
from tokenmill_api.dialects.rendering import Packed, Usage, derived_id, encode
from tokenmill_api.parsing.reply import ReplyParser
from tokenmill_api.parsing.syntax import Kind, Piece

_TEXT_CHOICE = b'{"index":%d,"delta":{"content":%b},"logprobs":null,"finish_reason":null}'
_REASONING_FIELDS = ("reasoning", "reasoning_content")
"""Clients are split between the two names."""


@dataclass(slots=True)
class _Choice:
    index: int
    parser: ReplyParser
    content: PackedText
    reasoning: PackedText = field(default_factory=PackedText)
    calls: list[tuple[str, PackedText]] = field(default_factory=list)
    """Each one's name and arguments."""
    entries: PackedList = field(default_factory=PackedList)
    token_ids: PackedList = field(default_factory=PackedList)
    ending: dict[str, Any] = field(default_factory=dict)


class ChatRenderer(ChunkRenderer):
    id_prefix = "chatcmpl-"
    body_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _start(self) -> None:
        super()._start()
        self._echo = "".join(filter(None, self._view.echo))
        echo = PackedText(self._echo)
        self._choices = [
            _Choice(index, ReplyParser(self._view.syntax), echo.copy())
            for index in range(self._job.num_choices)
        ]
        self._about_prompt: dict[str, Any] = {}

    def open(self) -> list[bytes]:
        """The SDK's accumulator needs to meet the choices in the order of their indexes."""
        delta = {"role": "assistant", "content": self._echo}
        return [frame for choice in self._choices for frame in self._delta_chunk(choice, delta)]

    def _outline(self, status: Status) -> dict[str, Any]:
        return self._whole([self._choice(choice) for choice in self._choices]) | self._about_prompt

    def _prefilled(self, event: Prefilled) -> list[Packed]:
        fields = self._prompt_fields(event)
        if self._keeps_body:
            self._about_prompt = fields
        nothing = {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}
        return self._packed_chunk(nothing, **fields) if fields else []

    def _token(self, event: Token) -> list[bytes]:
        choice = self._choices[event.choice]
        if self._is_text_enough and choice.parser.is_verbatim:
            if self._keeps_body:
                choice.content.append(event.text)
            if not (self._makes_frames and event.text):
                return []
            return [self._head + _TEXT_CHOICE % (event.choice, encode(event.text)) + self._tail]
        delta = self._apply(choice, choice.parser.feed(event))
        entries = [self._logprobs.entry(event.token_id, event.logprobs)] if event.logprobs else []
        token_ids = [event.token_id] if self._view.return_token_ids else []
        if self._keeps_body:
            choice.entries.extend(entries)
            choice.token_ids.extend(token_ids)
        extras: dict[str, Any] = {"token_ids": token_ids} if token_ids else {}
        if entries:
            extras["logprobs"] = {"content": entries, "refusal": None}
        return self._delta_chunk(choice, delta, **extras) if delta or extras else []

    def _finished(self, event: Finished) -> list[bytes]:
        choice = self._choices[event.choice]
        is_whole = event.reason == "stop" and not choice.parser.is_in_arguments
        frames = self._release(choice)
        reason = "tool_calls" if choice.calls and is_whole else event.reason
        choice.ending = {"finish_reason": reason, "stop_reason": event.stop}
        return frames + self._delta_chunk(choice, {}, **choice.ending)

    def _abandon(self) -> list[bytes]:
        return [frame for choice in self._choices for frame in self._release(choice)]

    def _release(self, choice: _Choice) -> list[bytes]:
        delta = self._apply(choice, choice.parser.finish())
        return self._delta_chunk(choice, delta) if delta else []

    def _apply(self, choice: _Choice, pieces: list[Piece]) -> dict[str, Any]:
        """Adds the pieces to the choice, and returns them as a delta."""
        delta: dict[str, Any] = {}
        for kind, text in pieces:
            if kind is Kind.CALL:
                choice.calls.append((text, PackedText()))
                index = len(choice.calls) - 1
                call = {"index": index, **self._call(choice, index, "")}
                delta.setdefault("tool_calls", []).append(call)
            elif kind is Kind.ARGUMENTS:
                continued = {"index": len(choice.calls) - 1, "function": {"arguments": ""}}
                delta.setdefault("tool_calls", [continued])[-1]["function"]["arguments"] += text
                self._keep(choice.calls[-1][1], text)
            elif kind is Kind.TEXT:
                delta["content"] = delta.get("content", "") + text
                self._keep(choice.content, text)
            elif text and self._view.include_reasoning:
                delta |= dict.fromkeys(_REASONING_FIELDS, delta.get("reasoning", "") + text)
                self._keep(choice.reasoning, text)
        return delta

    def _keep(self, kept: PackedText, text: str) -> None:
        if self._keeps_body:
            kept.append(text)

    def _delta_chunk(self, choice: _Choice, delta: dict[str, Any], **extras: Any) -> list[bytes]:
        plain = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._chunk(plain | extras)

    def _call(self, choice: _Choice, index: int, arguments: str | PackedText) -> dict[str, Any]:
        return {
            "id": derived_id("call", self._job.id, choice.index, index),
            "type": "function",
            "function": {"name": choice.calls[index][0], "arguments": arguments},
        }

    def _choice(self, choice: _Choice) -> dict[str, Any]:
        content = choice.content
        message: dict[str, Any] = {"role": "assistant", "content": content, "refusal": None}
        if choice.reasoning:
            message |= dict.fromkeys(_REASONING_FIELDS, choice.reasoning)
        if choice.calls:
            calls = [self._call(choice, index, call[1]) for index, call in enumerate(choice.calls)]
            message |= {"content": content or None, "tool_calls": calls}
        whole = {"index": choice.index, "message": message, "logprobs": None, "finish_reason": None}
        if self._job.params.logprobs is not None:
            whole["logprobs"] = {"content": choice.entries, "refusal": None}
        if self._view.return_token_ids:
            whole["token_ids"] = choice.token_ids
        return whole | choice.ending

    def _count_reasoning_tokens(self) -> int:
        return sum(choice.parser.num_reasoning_tokens for choice in self._choices)

    def _spell_usage(self, usage: Usage) -> dict[str, Any]:
        details = {"reasoning_tokens": usage.reasoning_tokens}
        return super()._spell_usage(usage) | {"completion_tokens_details": details}
