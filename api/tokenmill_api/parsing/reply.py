"""One choice's tokens in, its pieces out."""

from tokenmill.events import Token
from tokenmill_api.parsing.calls import CallReader
from tokenmill_api.parsing.reasoning import ReasoningReader
from tokenmill_api.parsing.syntax import Kind, Piece, Syntax


class ReplyParser:
    def __init__(self, syntax: Syntax) -> None:
        self._markers = syntax.skipped_markers
        self._reasoning: ReasoningReader | None = None
        if syntax.reasoning != "off":
            self._reasoning = ReasoningReader(is_open=syntax.reasoning == "open")
        self._calls = CallReader(syntax.calls) if syntax.calls else None
        self._num_tokens = 0
        self.num_reasoning_tokens = 0
        """Those up to the end of the thought, its tags included."""
        self.is_verbatim = not (self._reasoning or self._calls)
        """From here on each token's text is plain text, and need not be fed."""

    @property
    def is_in_arguments(self) -> bool:
        return self._calls is not None and self._calls.is_in_arguments

    def feed(self, token: Token) -> list[Piece]:
        if self.is_verbatim:
            return self._answer(token.text)
        text = token.text + self._markers.get(token.token_id, "")
        pieces: list[Piece] = []
        if reasoning := self._reasoning:
            self._num_tokens += 1
            pieces, text = reasoning.feed(text)
            if pieces or reasoning.is_thinking:
                self.num_reasoning_tokens = self._num_tokens
            if reasoning.is_done:
                self._reasoning = None
        pieces += self._answer(text)
        if self._calls and self._calls.is_done:
            self._calls = None
        self.is_verbatim = not (self._reasoning or self._calls)
        return pieces

    def finish(self) -> list[Piece]:
        """Releases what was held back in case it became markup."""
        pieces, text = self._reasoning.finish() if self._reasoning else ([], "")
        pieces += self._answer(text)
        pieces += self._calls.finish() if self._calls else []
        self._reasoning = self._calls = None
        return pieces

    def _answer(self, text: str) -> list[Piece]:
        if self._calls:
            return self._calls.feed(text)
        return [Piece(Kind.TEXT, text)] if text else []
