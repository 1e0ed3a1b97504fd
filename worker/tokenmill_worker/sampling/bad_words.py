"""Follows an output, for the banned sequences that it is about to complete."""

from collections.abc import Iterable


class BadWords:
    """Finds the tokens that would complete a banned sequence of two or more."""

    def __init__(self, words: Iterable[tuple[int, ...]]) -> None:
        self._endings: dict[tuple[int, ...], set[int]] = {}
        for word in words:
            self._endings.setdefault(word[:-1], set()).add(word[-1])
        self._lengths = {len(start) for start in self._endings}
        self._longest = max(self._lengths)
        self._recent: tuple[int, ...] = ()

    def advance(self, token_id: int) -> set[int]:
        """The tokens that may not follow this one."""
        self._recent = (*self._recent, token_id)[-self._longest :]
        starts = (self._recent[-length:] for length in self._lengths)
        return {token for start in starts for token in self._endings.get(start, ())}
