"""What a call is made of. A format lists its parts in order, with a string for each marker."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenmill_api.parsing.collector import CallCollector
from tokenmill_api.parsing.markup.lark import Lark, quote
from tokenmill_api.parsing.scanner import Reading, Scanner
from tokenmill_api.parsing.syntax import ArgumentKinds

NAME_CHARACTERS = re.compile(r"[a-zA-Z0-9_.:-]*")


class Signature(NamedTuple):
    """A function that a reply may call."""

    name: str
    schema: dict[str, Any]
    is_enforced: bool
    """Otherwise a grammar takes any arguments, and the schema only gives their types."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class Part(ABC):
    @abstractmethod
    def read(self, scanner: Scanner, calls: CallCollector) -> Reading[None]:
        """Raises Mismatch unless this part comes next."""

    @abstractmethod
    def rule(self, lark: Lark, function: Signature) -> str:
        """A fragment of a grammar. `read` takes whatever it allows."""

    @abstractmethod
    def write(self, call: Call) -> str:
        """For a template that cannot write a call itself."""

    def markers(self) -> tuple[str, ...]:
        """Its fixed text, which may hold special tokens."""
        return ()

    def kinds(self, function: Signature) -> ArgumentKinds:
        """What `read` will need to know of the schema."""
        return {}


@dataclass(frozen=True)
class Marker(Part):
    """Whitespace at its ends is written, but not required."""

    text: str

    def read(self, scanner: Scanner, calls: CallCollector) -> Reading[None]:
        if marker := self.text.strip():
            yield from scanner.expect(marker)

    def rule(self, lark: Lark, function: Signature) -> str:
        return lark.marker(self.text)

    def write(self, call: Call) -> str:
        return self.text

    def markers(self) -> tuple[str, ...]:
        return (self.text.strip(),)


class Name(Part):
    def read(self, scanner: Scanner, calls: CallCollector) -> Reading[None]:
        yield from scanner.skip_space()
        calls.name((yield from scanner.word(NAME_CHARACTERS)))

    def rule(self, lark: Lark, function: Signature) -> str:
        return quote(function.name)

    def write(self, call: Call) -> str:
        return call.name


NAME = Name()


class Series(Part):
    """Parts that follow each other."""

    def __init__(self, *parts: Part | str) -> None:
        self._parts = [Marker(part) if isinstance(part, str) else part for part in parts]

    def read(self, scanner: Scanner, calls: CallCollector) -> Reading[None]:
        for part in self._parts:
            yield from part.read(scanner, calls)

    def rule(self, lark: Lark, function: Signature) -> str:
        return " ".join(part.rule(lark, function) for part in self._parts)

    def write(self, call: Call) -> str:
        return "".join(part.write(call) for part in self._parts)

    def markers(self) -> tuple[str, ...]:
        return tuple(marker for part in self._parts for marker in part.markers() if marker)

    def kinds(self, function: Signature) -> ArgumentKinds:
        return {key: kinds for part in self._parts for key, kinds in part.kinds(function).items()}
