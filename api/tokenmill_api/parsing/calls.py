"""Finds the tool calls in an answer. Markup that makes no valid call stays text, all of it."""

import string
from collections.abc import Callable
from typing import TypeAlias

from tokenmill_api.parsing.collector import CallCollector
from tokenmill_api.parsing.markup.json_parts import JsonCall
from tokenmill_api.parsing.scanner import Mismatch, Reading, Scanner
from tokenmill_api.parsing.syntax import CallSyntax, Kind, Piece, split_at_marker

BodyReader: TypeAlias = Callable[[Scanner, CallCollector], Reading[None]]
"""Reads what stands between an opener and its closer."""


class CallReader:
    """The pieces, joined, do not depend on where the text was split."""

    def __init__(self, syntax: CallSyntax, read_body: BodyReader = JsonCall().read) -> None:  # noqa: B008
        self._syntax = syntax
        self._format = syntax.format
        self._read_body = read_body
        self._held = ""
        self._body: _Body | None = None
        self._is_at_boundary = True
        """Only whitespace has come since the start or the last call."""
        self._awaits_closer = False
        self._has_called = False
        self.is_done = False
        """From here on, everything is text."""

    @property
    def is_in_arguments(self) -> bool:
        """Whether the pieces so far end in the middle of a call."""
        return self._body is not None and self._body.calls.is_in_arguments

    def feed(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        while text:
            if self._body:
                text = self._continue_body(self._body, text, pieces)
                continue
            text, self._held = self._held + text, ""
            if self._awaits_closer:
                text = self._read_closer(text)
            elif self._is_at_boundary:
                text = self._read_boundary(text)
            else:
                text = self._read_text(text, pieces)
        return pieces

    def finish(self) -> list[Piece]:
        rest = self._held
        if self._body and not self._body.calls.is_released:
            rest = self._body.scanner.pop_read() + self._body.scanner.unread
        is_trailer = self._has_called and self._is_at_boundary and not self._skip_gap(rest)
        return [Piece(Kind.TEXT, rest)] if rest and not (is_trailer or self._awaits_closer) else []

    def _skip_gap(self, text: str) -> str:
        return text.lstrip(string.whitespace + self._format.separator * self._has_called)

    def _read_closer(self, text: str) -> str:
        stripped, closer = text.lstrip(), self._format.closer
        if stripped != closer and closer.startswith(stripped):
            self._held = text
            return ""
        self._awaits_closer = False
        return stripped.removeprefix(closer) if stripped.startswith(closer) else text

    def _read_boundary(self, text: str) -> str:
        stripped, openers = self._skip_gap(text), self._format.openers
        if stripped.startswith(openers) or (stripped.startswith("{") and self._may_omit_opener()):
            return self._begin_body(text, len(text) - len(stripped))
        if any(opener.startswith(stripped) for opener in openers):
            self._held = text
            return ""
        self._is_at_boundary = False
        self.is_done = self._syntax.is_text_json
        return text

    def _may_omit_opener(self) -> bool:
        could_be_json = self._syntax.is_text_json and not self._has_called
        return self._format.is_opener_optional and not could_be_json

    def _read_text(self, text: str, pieces: list[Piece]) -> str:
        shown, markup, after = (
            (text, "", None) if self.is_done else split_at_marker(text, *self._format.openers)
        )
        if shown:
            pieces.append(Piece(Kind.TEXT, shown))
        if after is None:
            self._held = markup
            return ""
        return self._begin_body(markup + after, len(markup) - len(markup.lstrip()))

    def _begin_body(self, text: str, start: int) -> str:
        """`start` is the opener's place, if it has one. Returns the text of the body."""
        opener = self._format.opener
        start += len(opener) * text.startswith(opener, start)
        self._body = _Body(self._syntax, self._read_body, lead=text[:start])
        return text[start:]

    def _continue_body(self, body: "_Body", text: str, pieces: list[Piece]) -> str:
        has_ended = body.feed(text)
        pieces += body.calls.pop_pieces()
        if not has_ended:
            return ""
        self._body = None
        self._is_at_boundary = body.calls.is_released
        if body.calls.is_released:
            self._has_called = True
            self._awaits_closer = bool(self._format.closer)
        else:
            pieces.append(Piece(Kind.TEXT, body.scanner.pop_read()))
        return body.scanner.unread


class _Body:
    """One run of a format's parser."""

    def __init__(self, syntax: CallSyntax, read: BodyReader, *, lead: str) -> None:
        self.scanner = Scanner()
        self.scanner.add(lead)
        self.scanner.take(len(lead))
        self.calls = CallCollector(syntax, self.scanner)
        self._reading = read(self.scanner, self.calls)

    def feed(self, text: str) -> bool:
        """Whether the body has ended, or has turned out to be none."""
        self.scanner.add(text)
        try:
            next(self._reading)
        except (StopIteration, Mismatch):
            return True
        return False
