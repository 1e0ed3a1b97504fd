"""Finds the calls of a model that makes them before it has closed its thought."""

import re
from collections.abc import Callable, Sequence

from tokenmill_api.limits import MAX_HELD_CALLS
from tokenmill_api.parsing.calls import CallReader
from tokenmill_api.parsing.syntax import Kind, Piece, split_at_marker


class ThoughtCalls:
    """A thought may also draft a call, which must not be made. So from a call's opener on, the
    thought is held back, and its last calls count only if the reply ends with them."""

    def __init__(self, openers: Sequence[str], new_reader: Callable[[], CallReader]) -> None:
        self._openers = openers
        self._new_reader = new_reader
        self._held: list[str] = []
        self._has_opener = False

    def screen(self, thought: Piece) -> list[Piece]:
        """The part of it that can be no call."""
        if not thought.text:
            return [thought]
        self._held.append(thought.text)
        if self._has_opener:
            return []
        shown, markup, after = split_at_marker("".join(self._held), *self._openers)
        self._held, self._has_opener = [markup, after or ""], after is not None
        return _as_thought(shown)

    def release(self) -> list[Piece]:
        """For when an answer follows."""
        text, self._held = "".join(self._held), []
        return _as_thought(text)

    def finish(self) -> list[Piece]:
        """For when none does."""
        text = "".join(self._held)
        openers = re.finditer("|".join(map(re.escape, self._openers)), text)
        for start in [opener.start() for opener in openers][-2 * MAX_HELD_CALLS :]:
            reader = self._new_reader()
            pieces = reader.feed(text[start:]) + reader.finish()
            if all(piece.kind is not Kind.TEXT for piece in pieces):
                return _as_thought(text[:start].rstrip()) + pieces
        return self.release()


def _as_thought(text: str) -> list[Piece]:
    return [Piece(Kind.REASONING, text)] if text else []
