"""Lists and texts that are kept as JSON while they grow.

As Python objects, a reply's logprobs take ten times the memory, and long to encode at the end.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Self, TypeVar

from tokenmill_api.dialects.rendering import Packed, encode

_T = TypeVar("_T")

_PIECE_BYTES = 2**16
_VALUES_PER_BATCH, _TEXTS_PER_BATCH = 256, 64


class _Growing(Packed):
    __slots__ = ("_tail",)

    def __init__(self) -> None:
        super().__init__([])
        self._tail = bytearray()

    def __bool__(self) -> bool:
        return bool(self._tail or self._pieces)

    def copy(self) -> Self:
        """The two share the memory of what they have so far."""
        twin = type(self)()
        twin._pieces += self._sealed()
        return twin

    def _write(self, encoded: bytes) -> None:
        self._tail += encoded
        if len(self._tail) >= _PIECE_BYTES:
            self._sealed()

    def _sealed(self) -> list[bytes]:
        if self._tail:
            self._pieces.append(bytes(self._tail))
            self._tail.clear()
        return self._pieces


class PackedText(_Growing):
    __slots__ = ("_latest",)

    def __init__(self, text: str = "") -> None:
        super().__init__()
        self._latest = [text]

    def __bool__(self) -> bool:
        return any(self._latest) or super().__bool__()

    def append(self, text: str) -> None:
        self._latest.append(text)
        if len(self._latest) > _TEXTS_PER_BATCH:
            self._encode_latest()

    def pieces(self) -> list[bytes]:
        return [b'"', *self._sealed(), b'"']

    def _encode_latest(self) -> None:
        texts, self._latest = self._latest, []
        self._write(encode("".join(texts))[1:-1])

    def _sealed(self) -> list[bytes]:
        if self._latest:
            self._encode_latest()
        return super()._sealed()


class PackedList(_Growing):
    __slots__ = ()

    def __init__(self, values: Iterable[object] = ()) -> None:
        super().__init__()
        for batch in batches(values) if values else ():
            self.extend(batch)

    def extend(self, values: Sequence[object]) -> None:
        if values:
            self._write(b"," * bool(self) + encode(values)[1:-1])

    def pieces(self) -> list[bytes]:
        return [b"[", *self._sealed(), b"]"]


def batches(values: Iterable[_T]) -> Iterator[list[_T]]:
    """Few enough at a time that encoding them holds up no other thread."""
    rest = iter(values)
    while batch := list(islice(rest, _VALUES_PER_BATCH)):
        yield batch
