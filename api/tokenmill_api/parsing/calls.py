"""Finds the tool calls in an answer. Markup that makes no valid call stays text, all of it."""

import re
import string

import msgspec

from tokenmill_api.parsing.syntax import CallSyntax, Kind, Piece, split_at_marker

_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


class CallReader:
    """The pieces, joined, do not depend on where the text was split."""

    def __init__(self, syntax: CallSyntax) -> None:
        self._syntax = syntax
        self._format = syntax.format
        self._held = ""
        self._call: _Call | None = None
        self._is_at_boundary = True
        """Only whitespace has come since the start or the last call."""
        self._awaits_closer = False
        self._has_called = False
        self.is_done = False
        """From here on, everything is text."""

    @property
    def is_in_arguments(self) -> bool:
        """Whether the pieces so far end in the middle of a call."""
        return self._call is not None and self._call.is_in_arguments

    def feed(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        while text:
            if self._call:
                text = self._read_call(self._call, text, pieces)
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
        rest = self._call.unreleased() if self._call else self._held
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
        stripped, opener = self._skip_gap(text), self._format.opener
        if stripped.startswith(opener):
            body = stripped.removeprefix(opener)
        elif opener.startswith(stripped):
            self._held = text
            return ""
        elif stripped.startswith("{") and self._may_omit_opener():
            body = stripped
        else:
            self._is_at_boundary = False
            self.is_done = self._syntax.is_text_json
            return text
        self._call = _Call(self._syntax, lead=text[: len(text) - len(body)])
        return body

    def _may_omit_opener(self) -> bool:
        could_be_json = self._syntax.is_text_json and not self._has_called
        return self._format.is_opener_optional and not could_be_json

    def _read_text(self, text: str, pieces: list[Piece]) -> str:
        shown, markup, after = (
            (text, "", None) if self.is_done else split_at_marker(text, self._format.opener)
        )
        if shown:
            pieces.append(Piece(Kind.TEXT, shown))
        if after is None:
            self._held = markup
            return ""
        self._call = _Call(self._syntax, lead=markup)
        return after

    def _read_call(self, call: "_Call", text: str, pieces: list[Piece]) -> str:
        rest = call.feed(text, pieces)
        if rest is None:
            return ""
        self._call = None
        self._is_at_boundary = call.is_released
        if call.is_released:
            self._has_called = True
            self._awaits_closer = bool(self._format.closer)
        else:
            pieces.append(Piece(Kind.TEXT, call.unreleased()))
        return rest


class _Call:
    """The JSON object of one call. Following its strings lets them hold braces and markers."""

    def __init__(self, syntax: CallSyntax, *, lead: str) -> None:
        self._syntax = syntax
        self._lead = lead
        self._chars: list[str] = []
        self._depth = 0
        self._is_in_string = False
        self._is_escaped = False
        self._may_release_early = syntax.is_held
        self.is_in_arguments = False
        self.is_released = False

    def unreleased(self) -> str:
        return "" if self.is_released else self._lead + "".join(self._chars)

    def feed(self, text: str, pieces: list[Piece]) -> str | None:
        """Returns what follows the object, once that has ended or turned out to be none."""
        arguments, rest = "", None
        for index, char in enumerate(text):
            if not self._advance(char):
                rest = text[index:]
                break
            self._chars.append(char)
            if self._may_release_early and self._depth == 2:
                pieces += self._release_head()
            if self.is_in_arguments:
                arguments += char
                self.is_in_arguments = self._depth > 1
            if char == "}" and self._depth == 0:
                pieces += [] if self._syntax.is_held else self._release_whole()
                rest = text[index + 1 :]
                break
        if arguments:
            pieces.append(Piece(Kind.ARGUMENTS, arguments))
        return rest

    def _advance(self, char: str) -> bool:
        """False for a character that shows the object to be broken."""
        if self._is_in_string:
            self._is_in_string = self._is_escaped or char != '"'
            self._is_escaped = not self._is_escaped and char == "\\"
        elif char == "{":
            self._depth += 1
        elif self._depth == 0:
            return char.isspace()
        elif char == "}":
            self._depth -= 1
        elif char == '"':
            self._is_in_string = True
        elif char == "<":
            return False
        return True

    def _release_head(self) -> list[Piece]:
        self._may_release_early = False
        head = _HEAD.fullmatch("".join(self._chars))
        if head is None or head[1] not in self._syntax.names:
            return []
        self.is_released = self.is_in_arguments = True
        return [Piece(Kind.CALL, head[1])]

    def _release_whole(self) -> list[Piece]:
        try:
            call = msgspec.json.decode("".join(self._chars), type=_Written)
            arguments = call.arguments_text()
        except (msgspec.DecodeError, RecursionError):
            return []
        if call.name not in self._syntax.names:
            return []
        self.is_released = True
        return [Piece(Kind.CALL, call.name), Piece(Kind.ARGUMENTS, arguments)]


class _Written(msgspec.Struct, forbid_unknown_fields=True):
    """A call as models write it. Any other field would be lost, so it makes the call text."""

    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()
    type: str = "function"
    id: str | int | None = None

    def arguments_text(self) -> str:
        text = bytes(self.arguments or self.parameters).decode() or "{}"
        if text.startswith('"'):  # some models quote the object, as the API does
            text = msgspec.json.decode(text, type=str)
        msgspec.json.decode(text, type=dict)
        return text
