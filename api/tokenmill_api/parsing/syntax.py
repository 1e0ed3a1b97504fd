"""The markup that a reply may hold, and the pieces that it is split into."""

from enum import Enum, auto
from typing import Literal, NamedTuple

import msgspec

THINK_OPENER, THINK_CLOSER = "<think>", "</think>"


class CallFormat(msgspec.Struct, frozen=True, kw_only=True):
    """How a model writes a call, around the object `{"name": ..., <arguments_key>: {...}}`."""

    opener: str
    closer: str
    arguments_key: str
    separator: str = ""
    is_opener_optional: bool = False
    """For a call that begins the reply or follows another."""


HERMES = CallFormat(opener="<tool_call>", closer="</tool_call>", arguments_key="arguments")
LLAMA3 = CallFormat(
    opener="<|python_tag|>",
    closer="",
    arguments_key="parameters",
    separator=";",
    is_opener_optional=True,
)


class CallSyntax(msgspec.Struct, frozen=True, kw_only=True):
    format: CallFormat
    names: tuple[str, ...]
    is_held: bool = False
    """A grammar guarantees each call, so its arguments can be passed on before they are whole."""
    is_text_json: bool = False
    """A reply that does not begin with a call is the user's JSON, whatever its strings hold."""


class Syntax(msgspec.Struct, frozen=True, kw_only=True):
    """Stored with the job, so that every front end splits its log in the same way."""

    reasoning: Literal["off", "optional", "open"] = "off"
    """`open` when the prompt ends inside a thought."""
    calls: CallSyntax | None = None
    skipped_markers: dict[int, str] = {}
    """Markers that are special tokens, whose text the worker leaves out."""


class Kind(Enum):
    TEXT = auto()
    REASONING = auto()
    """An empty one marks the end of the thought."""
    CALL = auto()
    """Begins a call. Its text is the function's name."""
    ARGUMENTS = auto()


class Piece(NamedTuple):
    kind: Kind
    text: str


def split_at_marker(text: str, marker: str) -> tuple[str, str, str | None]:
    """The text that is safe to show, the markup behind it, and what follows a whole marker.

    The markup is the marker, or what may yet become it, with the whitespace that leads up to it.
    """
    before, found, after = text.partition(marker)
    if not found:
        start = text.rfind(marker[0], -len(marker))  # no marker repeats its first character
        before = text[:start] if start >= 0 and marker.startswith(text[start:]) else text
    shown = before.rstrip()
    return shown, text[len(shown) : len(text) - len(after)], after if found else None
