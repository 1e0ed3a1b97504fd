"""What reads a reply, and the usual reader: for a thought in tags, and then text and calls."""

from typing import Protocol

from tokenmill_api.parsing.calls import CallReader
from tokenmill_api.parsing.reasoning import ReasoningReader
from tokenmill_api.parsing.syntax import Kind, Piece
from tokenmill_api.parsing.thought_calls import ThoughtCalls


class Reader(Protocol):
    """Splits one reply's text into pieces."""

    @property
    def is_thinking(self) -> bool: ...

    @property
    def is_in_arguments(self) -> bool:
        """Whether the pieces so far end in the middle of a call."""
        ...

    @property
    def is_done(self) -> bool:
        """From here on, everything is text."""
        ...

    def feed(self, text: str) -> list[Piece]: ...

    def finish(self) -> list[Piece]:
        """Releases what was held back in case it became markup."""
        ...


class ThoughtThenAnswer:
    def __init__(
        self,
        reasoning: ReasoningReader | None,
        calls: CallReader | None,
        thought_calls: ThoughtCalls | None = None,
    ) -> None:
        self._thought_calls = thought_calls
        self._reasoning = reasoning
        self._calls = calls

    @property
    def is_thinking(self) -> bool:
        return self._reasoning is not None and self._reasoning.is_thinking

    @property
    def is_in_arguments(self) -> bool:
        return self._calls is not None and self._calls.is_in_arguments

    @property
    def is_done(self) -> bool:
        return not (self._reasoning or self._calls)

    def feed(self, text: str) -> list[Piece]:
        pieces: list[Piece] = []
        if self._reasoning:
            pieces, text = self._screen(*self._reasoning.feed(text))
            if self._reasoning.is_done:
                self._reasoning = None
        pieces += self._answer(text)
        if self._calls and self._calls.is_done:
            self._calls = None
        return pieces

    def finish(self) -> list[Piece]:
        pieces, text = self._screen(*self._reasoning.finish()) if self._reasoning else ([], "")
        pieces += self._thought_calls.finish() if self._thought_calls else []
        pieces += self._answer(text)
        return pieces + (self._calls.finish() if self._calls else [])

    def _screen(self, thought: list[Piece], answer: str) -> tuple[list[Piece], str]:
        if screen := self._thought_calls:
            thought = [shown for piece in thought for shown in screen.screen(piece)]
            if answer:
                thought, self._thought_calls = thought + screen.release(), None
        return thought, answer

    def _answer(self, text: str) -> list[Piece]:
        if self._calls:
            return self._calls.feed(text)
        return [Piece(Kind.TEXT, text)] if text else []
