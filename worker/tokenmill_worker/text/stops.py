"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """Holds no state of a text, so one serves all the choices of a job.

    An automaton over many long stops would stall the batch while it was built. Searching sorted
    strings needs no set-up, and rules out each character as a start only once.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(set(stops) - {""})
        self._first_characters = frozenset(stop[0] for stop in self._stops)

    def may_start_in(self, text: str) -> bool:
        return not self._first_characters.isdisjoint(text)

    def find(self, text: str, num_seen: int) -> tuple[int, str] | None:
        """The start and the stop of the match that ends first after `num_seen` characters.

        The longest wins a tie.
        """
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := text.find(stop, max(0, num_seen - len(stop) + 1))) >= 0
        ]
        return min(matches)[1:] if matches else None

    def num_safe(self, text: str) -> int:
        """How many leading characters can be part of no match that is still to come."""
        for start, character in enumerate(text):
            if character in self._first_characters:
                tail = text[start:]
                index = bisect_left(self._stops, tail)
                if index < len(self._stops) and self._stops[index].startswith(tail):
                    return start
        return len(text)
