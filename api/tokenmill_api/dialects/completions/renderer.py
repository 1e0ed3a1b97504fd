"""Renders a job's log as a text completion."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenmill.events import Finished, Logprobs, Prefilled, Token
from tokenmill.jobs import Status
from tokenmill_api.dialects.openai.chunks import ChunkRenderer
from tokenmill_api.dialects.openai.logprobs import Offsets
from tokenmill_api.dialects.openai.packing import PackedList, PackedText, batches
from tokenmill_api.dialects.rendering import Packed, encode

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_TEXT_CHOICE = b'{"index":%d,"text":%b,"logprobs":null,"finish_reason":null}'

_Row = tuple[str, float | None, dict[str, float] | None, int]
"""One token's entry in each of the columns."""


@dataclass(slots=True)
class _Choice:
    offsets: Offsets | None = None
    text: PackedText = field(default_factory=PackedText)
    columns: Sequence[PackedList] = ()
    """Empty until its prompt has been read, or if there are no logprobs."""
    token_ids: PackedList = field(default_factory=PackedList)
    fields: dict[str, Any] = field(default_factory=dict)


class CompletionRenderer(ChunkRenderer):
    id_prefix = "cmpl-"
    body_object = chunk_object = "text_completion"

    def _start(self) -> None:
        super()._start()
        self._choices = [_Choice() for _ in range(self._job.num_choices)]

    def open(self) -> list[bytes]:
        return []

    def _outline(self, status: Status) -> dict[str, Any]:
        choices = [
            self._choice(index, choice.text, choice.columns, choice.token_ids) | choice.fields
            for index, choice in enumerate(self._choices)
        ]
        return self._whole(choices)

    def _prefilled(self, event: Prefilled) -> list[Packed]:
        text, rows = self._echo(event) if self._view.echo else ("", ())
        echo = PackedText(text)
        columns = [] if self._job.params.logprobs is None else [PackedList() for _ in _COLUMNS]
        for batch in batches(rows):
            _add_rows(columns, batch)
        fields, n = self._prompt_fields(event), self._job.params.n
        frames = []
        for index in range(event.prompt * n, (event.prompt + 1) * n):
            choice = self._choices[index]
            if self._job.params.logprobs is not None:
                choice.offsets = Offsets(self._tokenizer, len(text))
            if self._keeps_body:
                choice.text, choice.fields = echo.copy(), {**fields}
                choice.columns = [column.copy() for column in columns]
            if self._view.echo or fields:
                frames += self._packed_chunk(self._choice(index, echo, columns, []) | fields)
        return frames

    def _token(self, event: Token) -> list[bytes]:
        choice = self._choices[event.choice]
        if self._keeps_body:
            choice.text.append(event.text)
        if self._is_text_enough:
            if not (self._makes_frames and event.text):
                return []
            return [self._head + _TEXT_CHOICE % (event.choice, encode(event.text)) + self._tail]
        rows = []
        if event.logprobs and choice.offsets:
            offset = choice.offsets.advance(event.token_id)
            rows.append(self._row(event.token_id, event.logprobs, offset))
        if self._keeps_body and rows:
            _add_rows(choice.columns, rows)
        if self._keeps_body and self._view.return_token_ids:
            choice.token_ids.extend([event.token_id])
        if not self._makes_frames:
            return []
        columns = [*zip(*rows, strict=True)]
        return self._chunk(self._choice(event.choice, event.text, columns, [event.token_id]))

    def _finished(self, event: Finished) -> list[bytes]:
        ending = {"finish_reason": event.reason, "stop_reason": event.stop}
        self._choices[event.choice].fields |= ending
        return self._chunk({"index": event.choice, "text": "", "logprobs": None, **ending})

    def _abandon(self) -> list[bytes]:
        return []

    def _echo(self, event: Prefilled) -> tuple[str, Iterable[_Row]]:
        prompt, text = self._job.prompts[event.prompt], self._view.echo[event.prompt]
        text = self._tokenizer.decode(prompt) if text is None else text
        if self._job.params.logprobs is None:
            return text, []
        offsets = Offsets(self._tokenizer)
        starts = [offsets.advance(token_id) for token_id in prompt]
        added = max(0, offsets.position - len(text))  # a BOS, or a space, that the text lacks
        scored = zip(prompt, [None, *(event.logprobs or ())], starts, strict=True)
        return text, (self._row(id_, score, max(0, start - added)) for id_, score, start in scored)

    def _row(self, token_id: int, logprobs: Logprobs | None, offset: int) -> _Row:
        name = self._logprobs.name(token_id)
        if logprobs is None:
            return name, None, None, offset
        top = self._logprobs.by_name(token_id, logprobs, self._job.params.logprobs or 0)
        return name, logprobs.logprob, top, offset

    def _choice(
        self, index: int, text: object, columns: Sequence[object], token_ids: object
    ) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": index, "text": text, "logprobs": None}
        if self._job.params.logprobs is not None:
            choice["logprobs"] = dict(zip(_COLUMNS, columns or [()] * len(_COLUMNS), strict=True))
        if self._view.return_token_ids:
            choice["token_ids"] = token_ids
        return choice | {"finish_reason": None}


def _add_rows(columns: Sequence[PackedList], rows: list[_Row]) -> None:
    for column, values in zip(columns, zip(*rows, strict=True), strict=True):
        column.extend(values)
