"""One choice's tokens in, its pieces out."""

from tokenmill.events import Token
from tokenmill_api.parsing.formats.registry import FORMATS
from tokenmill_api.parsing.reader import Reader
from tokenmill_api.parsing.syntax import Kind, Piece, Syntax


class ReplyParser:
    def __init__(self, syntax: Syntax) -> None:
        self._markers = syntax.skipped_markers
        self._reader: Reader | None = FORMATS[syntax.format].reader(syntax)
        self._num_tokens = 0
        self.num_reasoning_tokens = 0
        """Those up to the end of the thought, its tags included."""
        self.is_verbatim = self._reader.is_done
        """From here on each token's text is plain text, and need not be fed."""

    @property
    def is_in_arguments(self) -> bool:
        return self._reader is not None and self._reader.is_in_arguments

    def feed(self, token: Token) -> list[Piece]:
        if self.is_verbatim or not (reader := self._reader):
            return [Piece(Kind.TEXT, token.text)] if token.text else []
        self._num_tokens += 1
        pieces = reader.feed(token.text + self._markers.get(token.token_id, ""))
        if reader.is_thinking or any(piece.kind is Kind.REASONING for piece in pieces):
            self.num_reasoning_tokens = self._num_tokens
        self.is_verbatim = reader.is_done
        return pieces

    def finish(self) -> list[Piece]:
        """Releases what was held back in case it became markup."""
        reader, self._reader = self._reader, None
        return reader.finish() if reader else []
