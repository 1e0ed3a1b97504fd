"""Decides when the parts of a call that is being read become pieces of the reply."""

import msgspec

from tokenmill_api.parsing.scanner import Mismatch, Scanner
from tokenmill_api.parsing.syntax import ArgumentKinds, CallSyntax, Kind, Piece


class CallCollector:
    """A held call is released as it comes. A free one is released once it is whole and valid."""

    def __init__(self, syntax: CallSyntax, scanner: Scanner) -> None:
        self.is_held = syntax.is_held
        self._syntax = syntax
        self._scanner = scanner
        self._name = ""
        self._arguments: list[str] = []
        self._pieces: list[Piece] = []
        self.is_released = False
        """Of the latest call. Until then, what the scanner has read may still be text."""
        self.is_in_arguments = False
        """The pieces so far end in the middle of a call."""

    @property
    def kinds(self) -> ArgumentKinds:
        return self._syntax.kinds.get(self._name, {})

    def expect_another(self) -> None:
        """What was read so far was markup."""
        self._scanner.pop_read()
        self._flush()
        self.is_released = self.is_in_arguments = False

    def name(self, name: str) -> None:
        if name not in self._syntax.names:
            raise Mismatch
        self._name = name

    def write(self, text: str) -> None:
        """Adds to the JSON of the arguments."""
        if self.is_held and not self.is_released:
            self._release()
            self.is_in_arguments = True
        self._arguments.append(text)

    def end_arguments(self) -> None:
        self.is_in_arguments = False
        if not self.is_held:
            try:
                msgspec.json.decode("".join(self._arguments), type=dict)
            except (msgspec.DecodeError, RecursionError):
                raise Mismatch from None
            self._release()

    def pop_pieces(self) -> list[Piece]:
        if self.is_released:
            self._flush()
        pieces, self._pieces = self._pieces, []
        return pieces

    def _release(self) -> None:
        self.is_released = True
        self._pieces.append(Piece(Kind.CALL, self._name))

    def _flush(self) -> None:
        if self._arguments and self.is_released:
            self._pieces.append(Piece(Kind.ARGUMENTS, "".join(self._arguments)))
        self._arguments = []
