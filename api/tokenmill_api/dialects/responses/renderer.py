"""Renders a job's log as a Response. Its last event repeats the whole, so all of it is kept."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from tokenmill.errors import RequestError
from tokenmill.events import Ended, Finished, Prefilled, Token
from tokenmill.jobs import Status
from tokenmill_api.dialects.openai.packing import PackedList
from tokenmill_api.dialects.openai.rendering import TokenRenderer
from tokenmill_api.dialects.rendering import (
    Frame,
    Packed,
    encode,
    failure_message,
    named_frame,
    pack,
)
from tokenmill_api.dialects.responses.output import (
    CALL_ITEMS,
    AnswerItem,
    OutputItem,
    ThoughtItem,
    Update,
)
from tokenmill_api.dialects.responses.view import Callee, ResponseView
from tokenmill_api.parsing.reply import ReplyParser
from tokenmill_api.parsing.syntax import Kind, Piece

_Item = TypeVar("_Item", bound=OutputItem)

_TEXT_DELTA = (
    b"event: response.output_text.delta\n"
    b'data: {"type":"response.output_text.delta","sequence_number":%d,"item_id":"%b",'
    b'"output_index":%d,"content_index":0,"delta":%b,"logprobs":[]}\n\n'
)


class ResponseRenderer(TokenRenderer):
    view_type = ResponseView
    _view: ResponseView
    id_prefix = "resp_"

    def _start(self) -> None:
        super()._start()
        self._parser = ReplyParser(self._view.syntax)
        self._items: list[OutputItem] = []
        self._current: OutputItem | None = None
        self._entries: list[msgspec.Raw] = []
        """Of the tokens that are not yet known to belong to the text."""
        self._extras: dict[str, Any] = (
            {"token_ids": PackedList()} if self._view.return_token_ids else {}
        )
        self._is_cut_short = False
        self._ending: Ended | None = None
        self._is_background = bool(self._view.settings["background"])
        first = Status.QUEUED if self._is_background else Status.IN_PROGRESS
        self._num_frames = 0
        self._frames: list[Frame] = []
        if self._makes_frames:
            self._emit_state("created", first)
            self._emit_state(first.value, first)
        self._opening = self._take()

    def open(self) -> list[bytes]:
        return [bytes(frame) for frame in self._opening]

    def _outline(self, status: Status) -> dict[str, Any]:
        job, ending = self._job, self._ending
        outcome = self._outcome(status)
        shortfall = {"reason": "max_output_tokens"} if outcome == "incomplete" else None
        return {
            "id": self.id,
            "object": "response",
            "created_at": int(job.created_at),
            "completed_at": ending.at_ms // 1000 if ending and outcome == "completed" else None,
            "model": job.model,
            **self._system_fingerprint,
            "status": outcome,
            "error": _error(ending) if ending and outcome == "failed" else None,
            "incomplete_details": shortfall,
            "output": [item.whole() for item in self._items],
            "usage": self._usage() if ending else None,
            "temperature": job.params.temperature,
            "top_p": job.params.top_p,
            **self._view.settings,
            **self._extras,
        }

    def _prefilled(self, event: Prefilled) -> list[Frame]:
        if self._is_background:
            self._emit_state("in_progress", Status.IN_PROGRESS)
        self._extras |= self._prompt_fields(event)
        return self._take()

    def _token(self, event: Token) -> list[Frame]:
        if self._view.return_token_ids:
            self._extras["token_ids"].extend([event.token_id])
        item = self._current
        if event.logprobs:
            entry = self._logprobs.entry(event.token_id, event.logprobs)
            self._entries.append(msgspec.Raw(encode(entry)))
        elif self._parser.is_verbatim and type(item) is AnswerItem:
            item.parts.append(event.text)
            if not (self._makes_frames and event.text):
                return []
            number, self._num_frames = self._num_frames, self._num_frames + 1
            return [_TEXT_DELTA % (number, item.id.encode(), item.index, encode(event.text))]
        self._apply(self._parser.feed(event))
        return self._take()

    def _finished(self, event: Finished) -> list[Frame]:
        self._is_cut_short = event.reason == "length"
        is_whole = not (self._is_cut_short or self._parser.is_in_arguments)
        self._apply(self._parser.finish())
        if not self._items:
            self._add_text("")
        self._close_output("completed" if is_whole else "incomplete")
        return self._take()

    def _ended(self, event: Ended) -> list[Frame]:
        self._apply(self._parser.finish())
        self._close_output("incomplete")
        self._ending = event
        outcome = self._outcome(event.status)
        self._emit_state("failed" if outcome == "cancelled" else outcome, event.status)
        return self._take()

    def _apply(self, pieces: list[Piece]) -> None:
        """Only text has a place for logprobs, so those of a thought or a call are dropped."""
        for kind, text in pieces:
            if kind is Kind.TEXT:
                self._add_text(text)
            elif kind is Kind.CALL:
                callee = self._view.callees.get(text) or Callee("function_call", "", text)
                self._begin(CALL_ITEMS[callee.item_type], callee.name, callee.namespace)
            elif kind is Kind.ARGUMENTS:
                self._emit(*self._items[-1].extend(text))
            elif text and self._view.include_reasoning:
                if not isinstance(self._current, ThoughtItem):
                    self._begin(ThoughtItem)
                self._emit(*self._items[-1].extend(text))
        if pieces:
            self._entries = []

    def _add_text(self, text: str) -> None:
        item = self._current
        if not isinstance(item, AnswerItem):
            item = self._begin(AnswerItem)
        entries, self._entries = self._entries, []
        item.parts.append(text)
        item.entries.extend(entries)
        if text or entries:
            self._emit(item.delta(text, logprobs=entries))

    def _begin(self, kind: Callable[..., _Item], *names: str) -> _Item:
        self._close_item("completed")
        item = kind(self._job.id, len(self._items), *names, is_locating=self._view.has_locating_ids)
        self._items.append(item)
        self._current = item
        self._emit(*item.opening())
        return item

    def _close_output(self, status: str) -> None:
        if self._entries and isinstance(self._current, AnswerItem):
            self._add_text("")
        self._close_item(status)

    def _close_item(self, status: str) -> None:
        if item := self._current:
            item.status, self._current = status, None
            self._emit(*item.closing())

    def _emit_state(self, event: str, status: Status) -> None:
        if self._makes_frames:
            self._emit((event, {"response": self._outline(status)}))

    def _emit(self, *updates: Update) -> None:
        for event, fields in updates if self._makes_frames else ():
            kind = f"response.{event}"
            data = pack({"type": kind, "sequence_number": self._num_frames, **fields}).pieces()
            frame = [b"event: %b\ndata: " % kind.encode(), *data, b"\n\n"]
            self._frames.append(Packed(frame) if len(data) > 1 else b"".join(frame))
            self._num_frames += 1

    def _take(self) -> list[Frame]:
        frames, self._frames = self._frames, []
        return frames

    def _outcome(self, status: Status) -> str:
        if self._ending is None:
            return "queued" if status is Status.QUEUED else "in_progress"
        if self._ending.status is Status.COMPLETED:
            return "incomplete" if self._is_cut_short else "completed"
        return "cancelled" if self._ending.status is Status.CANCELLED else "failed"

    def _count_reasoning_tokens(self) -> int:
        return self._parser.num_reasoning_tokens

    def _usage(self) -> dict[str, Any]:
        usage = self.usage()
        return {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        }


def error_frame(error: RequestError, number: int) -> bytes:
    """The SDK raises only for an event that has the key `error`, so it has both shapes."""
    fields = {"code": error.code, "message": error.message, "param": error.param}
    return named_frame("error", sequence_number=number, **fields, **error.body())


def _error(ending: Ended) -> dict[str, str]:
    """The SDK's list of codes is closed, so the job's own cannot be given."""
    return {"code": "server_error", "message": failure_message(ending)}
