"""Takes the thought off the front of a reply."""

from enum import Enum, auto

from tokenmill_api.parsing.syntax import THINK, Kind, Piece, ThoughtTags, split_at_marker

_MAX_LEADING_WHITESPACE = 2
"""Waiting for an opener behind more would hold back a reply that has none."""


class _State(Enum):
    UNDECIDED = auto()
    THINKING = auto()
    CLOSED = auto()
    ANSWERING = auto()


class ReasoningReader:
    """Drops the tags and the whitespace next to them, and nothing else."""

    def __init__(
        self, *, is_open: bool, tags: ThoughtTags = THINK, is_lenient: bool = False
    ) -> None:
        """If lenient, a lone closer is an empty thought, and a thought may follow a thought."""
        self._is_lenient = is_lenient
        self._gap = ""
        self._tags = tags
        self._state = _State.THINKING if is_open else _State.UNDECIDED
        self._held = ""
        self._has_begun = False

    @property
    def is_thinking(self) -> bool:
        return self._state is _State.THINKING

    @property
    def is_done(self) -> bool:
        """From here on, `feed` returns its text as it is."""
        return self._state is _State.ANSWERING

    def feed(self, text: str) -> tuple[list[Piece], str]:
        """The reasoning that this text releases, and the part that belongs to the answer."""
        text, self._held = self._held + text, ""
        pieces: list[Piece] = []
        if self._state is _State.UNDECIDED:
            text = self._read_opener(text)
        while text and self._state is not _State.ANSWERING:
            if self._state is _State.THINKING:
                text = self._read_thought(text, pieces)
            elif text := text.lstrip():
                text = self._read_after_thought(text)
        return pieces, text

    def finish(self) -> tuple[list[Piece], str]:
        held, self._held = self._held, ""
        return ([Piece(Kind.REASONING, held)], "") if self.is_thinking and held else ([], held)

    def _read_opener(self, text: str) -> str:
        stripped, opener = text.lstrip(), self._tags.opener
        tags = (opener, self._tags.closer) if self._is_lenient else (opener,)
        if len(text) - len(stripped) <= _MAX_LEADING_WHITESPACE:
            if stripped.startswith(tags):
                self._state, self._has_begun = _State.THINKING, False
                return stripped.removeprefix(opener)
            if any(tag.startswith(stripped) for tag in tags):
                self._held = text
                return ""
        self._state = _State.ANSWERING
        return text

    def _read_after_thought(self, text: str) -> str:
        if self._is_lenient:
            return self._read_opener(text)
        self._state = _State.ANSWERING
        return text

    def _read_thought(self, text: str, pieces: list[Piece]) -> str:
        text = text if self._has_begun else text.lstrip()
        shown, markup, after = split_at_marker(text, self._tags.closer)
        if shown:
            pieces.append(Piece(Kind.REASONING, shown if self._has_begun else self._gap + shown))
            self._has_begun, self._gap = True, "\n"
        if after is None:
            self._held = markup
            return ""
        self._state = _State.CLOSED
        pieces.append(Piece(Kind.REASONING, ""))
        return after
