"""Divides a step into forward passes for transformers, which takes only rectangles of tokens."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_CHEAP_LENGTH = 256  # up to this length, padding costs a CPU less than another pass
# What takes a GPU about as long as one new token does, in a model of several billion weights.
_CACHED_PER_TOKEN = 32
_PAIRS_PER_TOKEN = 8192


class Shape(NamedTuple):
    """The size of a pass. Each sequence is padded to the same `new`, `length` and `rows`."""

    sequences: int
    new: int
    length: int
    """Cached and new tokens together."""
    rows: int
    """Of logits."""

    @property
    def pairs(self) -> int:
        return self.sequences * self.new * self.length


class Span(NamedTuple):
    """The new tokens of one sequence, at the positions from `start` up to `end`."""

    sequence: int
    start: int
    end: int
    first_logit: int
    """No logits are wanted before this position."""

    @property
    def shape(self) -> Shape:
        rows = max(1, self.end - max(self.start, self.first_logit))  # transformers reads 0 as all
        return Shape(1, self.end - self.start, self.end, rows)


@dataclass(frozen=True, slots=True)
class Costs:
    """Upper bounds on the bytes that a pass takes at its peak."""

    per_pass: int
    per_new_token: int
    per_gathered_token: int
    per_pair: int
    """Of a new token and a gathered one."""
    per_row: int

    def bytes_for(self, shape: Shape) -> int:
        each = (
            shape.new * self.per_new_token
            + shape.length * self.per_gathered_token
            + shape.rows * self.per_row
        )
        return self.per_pass + shape.sequences * each + shape.pairs * self.per_pair


@dataclass(frozen=True, slots=True)
class Budget:
    costs: Costs
    num_bytes: int


@dataclass(slots=True)
class Pass:
    spans: list[Span]
    shape: Shape
    work: float
    """What its spans would take without padding, in new tokens."""


@dataclass(frozen=True, slots=True)
class Planner:
    max_padding: int = 0
    """The work, in new tokens, that a pass may spend on padding: about what another pass costs.
    With 0, sequences share a pass if they have equally many new tokens and similar lengths."""
    budget: Budget | None = None
    max_padded_length: float = math.inf
    """A longer sequence shares a pass only with those at the very same positions."""

    def plan(self, spans: Iterable[Span]) -> list[Pass]:
        """Passes to run in this order. Only a pass of one token can exceed the budget."""
        pieces: list[Pass] = []
        alike, aligned = defaultdict(list), defaultdict(list)
        for span in spans:
            whole = _alone(span)
            if not self._fits(whole.shape):
                pieces += map(_alone, self._cut(span))
            elif span.end > self.max_padded_length:
                aligned[span.start, span.end].append(whole)
            else:
                band = 0 if self.max_padding else _length_band(span.end)
                alike[whole.shape.new, band].append(whole)
        unpadded = [each for group in aligned.values() for each in self._join(group, math.inf)]
        # Equal spans join first, or a prompt's pass would pad a few decodes and save no pass by it.
        allowed = self.max_padding or math.inf
        passes = [each for group in alike.values() for each in self._join(group, allowed)]
        return pieces + unpadded + (self._join(passes, allowed) if self.max_padding else passes)

    def _fits(self, shape: Shape) -> bool:
        return self.budget is None or self.budget.costs.bytes_for(shape) <= self.budget.num_bytes

    def _cut(self, span: Span) -> Iterator[Span]:
        def is_too_far(end: int) -> bool:
            return not self._fits(span._replace(end=end).shape)

        while span.start < span.end:
            count = bisect_right(range(span.start + 1, span.end + 1), False, key=is_too_far)
            end = span.start + max(count, 1)
            yield span._replace(end=end)
            span = span._replace(start=end)

    def _join(self, passes: list[Pass], max_padding: float) -> list[Pass]:
        joined: list[Pass] = []
        for guest in sorted(passes, key=lambda it: (it.shape.new, it.shape.length), reverse=True):
            for host in reversed(joined):
                shape = _around(host.shape, guest.shape)
                work = host.work + guest.work
                if _work(shape) - work <= max_padding and self._fits(shape):
                    host.spans += guest.spans
                    host.shape, host.work = shape, work
                    break
            else:
                joined.append(guest)
        return joined


def _alone(span: Span) -> Pass:
    shape = span.shape
    return Pass([span], shape, _work(shape))


def _around(one: Shape, other: Shape) -> Shape:
    return Shape(one.sequences + other.sequences, *map(max, one[1:], other[1:]))


def _work(shape: Shape) -> float:
    tokens = shape.new + shape.length / _CACHED_PER_TOKEN
    return shape.sequences * tokens + shape.pairs / _PAIRS_PER_TOKEN


def _length_band(length: int) -> int:
    """Past the cheap ones, the lengths in a band are at most four times apart."""
    return (((length - 1) // _CHEAP_LENGTH).bit_length() + 1) // 2
