"""The markup that a reply may hold, and the pieces that it is split into."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Literal, NamedTuple, TypeAlias

import msgspec

THINK_OPENER, THINK_CLOSER = "<think>", "</think>"

ArgumentKinds: TypeAlias = dict[str, tuple[str, ...]]
"""For arguments that are written as bare text: the JSON types that each may spell. Any other text
is a string. `string` among them means that the argument is JSON, with its quotes."""


class ThoughtTags(msgspec.Struct, frozen=True):
    opener: str
    closer: str


THINK = ThoughtTags(THINK_OPENER, THINK_CLOSER)


class CallFormat(msgspec.Struct, frozen=True, kw_only=True):
    """The markers around a call, or around a section that holds several."""

    opener: str
    closer: str
    arguments_key: str = "arguments"
    """Where a call is the object `{"name": ..., <arguments_key>: {...}}`."""
    separator: str = ""
    is_opener_optional: bool = False
    """For such an object that begins the reply or follows another."""
    inner_opener: str = ""
    """The marker after the opener, if models are known to begin a call with it alone."""

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, self.inner_opener) if self.inner_opener else (self.opener,)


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
    kinds: dict[str, ArgumentKinds] = {}
    """By function."""


class Syntax(msgspec.Struct, frozen=True, kw_only=True):
    """Stored with the job, so that every front end splits its log in the same way."""

    reasoning: Literal["off", "optional", "open"] = "off"
    """`open` when the prompt ends inside a thought."""
    calls: CallSyntax | None = None
    skipped_markers: dict[int, str] = {}
    """Markers that are special tokens, whose text the worker leaves out."""
    format: str = "hermes"
    """A name in the registry. Release 1 stored none: `calls` has all that its two formats need."""
    thought: ThoughtTags = THINK
    is_answer_held: bool = False
    """A grammar holds the answer's text, so none of that is markup."""

    @property
    def version(self) -> int:
        """The oldest version of a stored view whose readers split the reply rightly."""
        return 1 if self.format in ("hermes", "llama3") and self.thought == THINK else 2

    @property
    def is_lenient(self) -> bool:
        """About misplaced tags of a thought. A view of version 1 reads as release 1 reads it."""
        return self.version > 1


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


def split_at_marker(text: str, marker: str, *others: str) -> tuple[str, str, str | None]:
    """The text that is safe to show, the markup behind it, and what follows the first marker.

    The markup is that marker, or what may yet become one, with the whitespace that leads up to it.
    """
    start, found = find_marker(text, (marker, *others))
    shown = text[:start].rstrip()
    if not found:
        return shown, text[len(shown) :], None
    end = start + len(found)
    return shown, text[len(shown) : end], text[end:]


def find_marker(text: str, markers: Sequence[str], start: int = 0) -> tuple[int, str]:
    """The first marker and its place. With none, the place from which the text may become one."""
    place, found = len(text), ""
    for marker in markers:
        if 0 <= (index := text.find(marker, start, place + len(marker))) < place:
            place, found = index, marker
    for marker in () if found else markers:
        index = text.find(marker[0], max(start, len(text) - len(marker) + 1), place)
        while index >= 0 and not marker.startswith(text[index:]):
            index = text.find(marker[0], index + 1, place)
        place = place if index < 0 else index
    return place, found
