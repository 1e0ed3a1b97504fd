"""Granite 3, which lists its calls and wraps an answer that follows a thought. 4 is as Hermes."""

from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.markup.json_parts import JsonCall
from tokenmill_api.parsing.reasoning import ReasoningReader
from tokenmill_api.parsing.syntax import CallFormat, Piece, Syntax, split_at_marker

_OPENER, _CLOSER = "<response>", "</response>"


class _Unwrapper(ReasoningReader):
    """Also drops the tags around the answer."""

    def __init__(self, *, is_open: bool) -> None:
        super().__init__(is_open=is_open)
        self._markup = ""
        self._awaited: str | None = _OPENER

    @property
    def is_done(self) -> bool:
        return super().is_done and self._awaited is None

    def feed(self, text: str) -> tuple[list[Piece], str]:
        pieces, answer = super().feed(text)
        answer, self._markup = self._markup + answer, ""
        if self._awaited == _OPENER:
            if _OPENER.startswith(answer.rstrip()):
                self._markup = answer
                return pieces, ""
            self._awaited = _CLOSER if answer.startswith(_OPENER) else None
            answer = answer.removeprefix(_OPENER).lstrip() if self._awaited else answer
        if self._awaited == _CLOSER:
            answer, markup, after = split_at_marker(answer, _CLOSER)
            if after is None:
                self._markup = markup
            else:
                answer, self._awaited = answer + after, None
        return pieces, answer

    def finish(self) -> tuple[list[Piece], str]:
        pieces, answer = super().finish()
        return pieces, self._markup + answer


class _Granite(Format):
    def _thought_reader(self, syntax: Syntax) -> ReasoningReader:
        return _Unwrapper(is_open=syntax.reasoning == "open")


GRANITE3 = _Granite(
    name="granite3",
    sign=r"(?s)<\|tool_call\|>.*<\|start_of_role\|>",
    calls=CallFormat(opener="<|tool_call|>", closer="]"),
    call=JsonCall(),
    is_section=True,
    opening="[",
    between=", ",
)
