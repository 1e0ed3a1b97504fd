"""Lets a parser be written as if it had the whole text, and run while the text still arrives.

Such a parser is a generator. It yields whenever it needs text that has not come yet, so what it
finds cannot depend on where the text was split.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from tokenmill_api.parsing.syntax import find_marker

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Mismatch(Exception):
    """The text is not the markup that was expected."""


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._read: list[str] = []

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def add(self, text: str) -> None:
        self._text, self._at = self.unread + text, 0

    def pop_read(self) -> str:
        """What has been read since the last call of this."""
        text, self._read = "".join(self._read), []
        return text

    def take(self, length: int) -> str:
        """Reads text that is known to have come."""
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        self._read.append(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character, which stays unread."""
        while self._at == len(self._text):
            yield
        return self._text[self._at]

    def sees(self, *markers: str, after: int = 0) -> Reading[str]:
        """Which of these comes after so many characters and any whitespace, or "". Reads none."""
        while True:
            after += len(self._match(_SPACE, after))
            start = self._at + after
            for marker in markers:
                if self._text.startswith(marker, start):
                    return marker
            if not any(each.startswith(self._text[start : start + len(each)]) for each in markers):
                return ""
            yield

    def accept(self, *markers: str) -> Reading[str]:
        """Like `sees`, but reads up to the end of the marker that it finds."""
        if marker := (yield from self.sees(*markers)):
            self.take(len(self._match(_SPACE)) + len(marker))
        return marker

    def expect(self, *markers: str) -> Reading[str]:
        if not (marker := (yield from self.accept(*markers))):
            raise Mismatch
        return marker

    def copy(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Reads a run of a class of characters, such as `[a-z]*`, and passes it on as it comes."""
        while True:
            if text := self.take(len(self._match(characters))):
                sink(text)
            if self._at < len(self._text):
                return
            yield

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        """Such a run as a whole."""
        parts: list[str] = []
        yield from self.copy(characters, parts.append)
        return "".join(parts)

    def skip_space(self) -> Reading[None]:
        yield from self.word(_SPACE)

    def copy_until(self, markers: Sequence[str], sink: Sink) -> Reading[str]:
        """Passes on the text before the first of these, and returns that one, still unread."""
        while True:
            place, found = find_marker(self._text, markers, self._at)
            if text := self.take(place - self._at):
                sink(text)
            if found:
                return found
            yield

    def _match(self, characters: re.Pattern[str], after: int = 0) -> str:
        match = characters.match(self._text, self._at + after)
        return match[0] if match else ""
