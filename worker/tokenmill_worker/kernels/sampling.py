"""What the sampler asks of a set of kernels, and the layout of the arrays that pass between them.

Every array holds 32-bit words, with floats stored by their bits, so that Numba reads it where it
lies and a GPU receives it in one copy.

The sampling kernels all compute the same function:

- Tokens are ranked by logit, and the lower id wins a tie. Each filter keeps a leading part of that
  ranking, never less than one token, so together they come down to one *cut*.
- A token's *weight* is `exp((logit - best) / temperature)` in fixed point. Sums of integers do not
  depend on their order, so any way of splitting the work gives the same cut and the same draw.
- The draw lays the surviving weights end to end by token id, and picks the token at a fraction of
  their sum. That fraction is the first 53 bits of Philox-4x32-10, with the seed as its key and
  (position, choice, 0, 0) as its counter.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

Words: TypeAlias = npt.NDArray[np.int32]

UNIT_WEIGHT = 2.0**40
"""The best token's weight. Eight million of them still sum within 63 bits."""

# A slot: one row of the table, kept for the life of a choice.
INVERSE_TEMPERATURE = 0  # float; 0 is greedy
MIN_P_GAP = 1  # float: a survivor's logit is at least the best one plus this
TOP_K = 2  # 0 is off
TOP_P = 3  # float; 1 is off
REPETITION_PENALTY = 4  # float
PRESENCE_PENALTY = 5  # float
FREQUENCY_PENALTY = 6  # float
SEED_LOW = 7
SEED_HIGH = 8
CHOICE = 9
NUM_ALTERNATIVES = 10  # NONE without logprobs
PROCESSED_LOGPROBS = 11
NUM_ENTRIES = 12
FIRST_ENTRY = 13

# An entry of a slot: how one token's logit changes. No two name the same token.
ENTRY_TOKEN = 0
ENTRY_BIAS = 1  # float; minus infinity bans the token
ENTRY_COUNT = 2  # times in the output; 0 if only in the prompt; NONE if in neither
ENTRY_WORDS = 3

# A draw: one row of a step.
LOGITS_ROW = 0
SLOT = 1
POSITION = 2
MASK = 3  # a row of the step's masks, or NONE
RAW_COPY = 4  # where to keep the unedited logits for raw logprobs, or NONE
GIVEN_TOKEN = 5  # a token to score in place of drawing one, or NONE
DRAW_WORDS = 6

# A result. The words after the token are written only with logprobs.
TOKEN = 0  # or one of the two faults below
RANK = 1
LOGPROB = 2  # float
FIRST_ALTERNATIVE = 3  # pairs of a token and its float logprob

NONE = -1
INVALID_LOGITS = -1  # NaN or plus infinity
NOTHING_TO_DRAW = -2

FINGERPRINT = zlib.crc32(repr([item for item in globals().items() if item[0].isupper()]).encode())
"""Of the constants above. Kernels compile them in, and no JIT's cache watches this file."""


class SlotTable:
    """The slots of all open choices, with a note of what a copy on a device has yet to learn."""

    def __init__(self, num_slots: int) -> None:
        self.words: Words = np.zeros((num_slots, FIRST_ENTRY + 64 * ENTRY_WORDS), np.int32)
        """Replaced by a new array when it grows."""
        self.changes: list[tuple[int, int, int]] = []
        """The slot, first word and length of each write since the last step."""
        self._free = list(reversed(range(num_slots)))

    def acquire(self) -> int:
        if not self._free:
            num_slots, width = self.words.shape
            self._grow(2 * num_slots, width)
            self._free += reversed(range(num_slots, 2 * num_slots))
        return self._free.pop()

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def write(self, slot: int, start: int, words: Words | list[int]) -> None:
        stop = start + len(words)
        if stop > self.words.shape[1]:
            self._grow(len(self.words), 2 * stop)
        self.words[slot, start:stop] = words
        self.changes.append((slot, start, len(words)))

    def _grow(self, num_slots: int, width: int) -> None:
        old, self.words = self.words, np.zeros((num_slots, width), np.int32)
        self.words[: old.shape[0], : old.shape[1]] = old


@dataclass(slots=True)
class Step:
    draws: Words
    """[draws, DRAW_WORDS]. A row of logits that is edited belongs to one draw alone."""
    masks: Words
    """[masks, ceil(vocabulary / 32)]: token t is allowed if bit t % 32 of word t // 32 is set."""
    has_edits: bool = False
    """Whether any draw has a mask, an entry or a raw copy."""
    num_raw_copies: int = 0
    num_alternatives: int = 0
    """The most that any draw asks for."""
    after_edits: Callable[[], None] | None = None
    """Changes the logits further, before the temperature."""

    @property
    def result_shape(self) -> tuple[int, int]:
        return len(self.draws), FIRST_ALTERNATIVE + 2 * self.num_alternatives


class SamplingKernels(Protocol):
    def sample(self, logits: torch.Tensor, table: SlotTable, step: Step) -> Words:
        """Edits the step's rows of `logits` in place, and returns a result for each draw.

        `logits` is contiguous float32, [rows, vocabulary]. The result holds until the next call.
        """
        ...
