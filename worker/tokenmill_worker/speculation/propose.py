"""Drafts by prompt lookup: what followed the latest tokens last time may follow them again."""

from itertools import count, cycle, islice

_NGRAM_SIZES = (6, 3)  # a long match picks the right place; a short one starts a copy sooner
# Lengths go 2, 5, 11, which with the drawn token fill the CPU kernels' tiles of 6 rows.
_FIRST_LENGTH = 2
_MAX_LENGTH = 11
_MAX_PAUSE = 16


def max_drafting_tokens(max_step_tokens: int) -> int:
    """Drafts are nearly free only while a step is so small that reading weights is its cost."""
    return min(max_step_tokens, max(16, max_step_tokens // 16))


class NgramProposer:
    """Serves one sequence, whose list of tokens it reads as that grows."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids
        self._followers: dict[
            tuple[int, ...], int
        ] = {}  # the position after each n-gram's last use
        self._num_indexed = 0
        self._length = _FIRST_LENGTH
        self._next_pause = 0
        self._paused_until = 0

    def propose(self, limit: int) -> tuple[int, ...]:
        tokens = self._token_ids
        if limit <= 0 or len(tokens) < self._paused_until:
            return ()
        self._extend_index()
        length = min(limit, self._length)
        for size in _NGRAM_SIZES:
            if start := self._followers.get(tuple(tokens[-size:])):
                # A source that runs into the end of the text is a loop, so it goes round again.
                return tuple(islice(cycle(tokens[start : start + length]), length))
        return ()

    def record(self, num_drafts: int, num_accepted: int) -> None:
        """Drafts lengthen while they are right, and pause ever longer while they are all wrong."""
        if num_accepted == num_drafts:
            self._length = min(2 * self._length + 1, _MAX_LENGTH)
        else:
            self._length = max(num_accepted, _FIRST_LENGTH)
        if num_accepted:
            self._next_pause = 0
        else:
            self._paused_until = len(self._token_ids) + self._next_pause
            self._next_pause = min(2 * self._next_pause + 1, _MAX_PAUSE)

    def _extend_index(self) -> None:
        """Adds the n-grams that a token follows, which leaves out the one to be looked up."""
        for size in _NGRAM_SIZES:
            first = max(self._num_indexed, size)
            window = self._token_ids[first - size : -1]
            ngrams = zip(*(window[offset:] for offset in range(size)), strict=False)
            self._followers.update(zip(ngrams, count(first)))
        self._num_indexed = len(self._token_ids)
