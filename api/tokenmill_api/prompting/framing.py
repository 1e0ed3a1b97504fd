"""The special tokens that a tokenizer puts around one text or a pair, and what fits among them."""

from dataclasses import dataclass
from itertools import groupby
from typing import Self

from tokenmill.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Frame:
    """As in `[CLS] first [SEP] second [SEP]`. The default one adds nothing."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    num_first_types: int | None = None
    """Of `between`, the tokens that still have type 0. None if the second text has it too."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, *, is_pair: bool) -> Self:
        tokens = tokenizer.template(is_pair=is_pair)
        parts: list[list[tuple[int, int | None, int]]] = [[]]
        for text, run in groupby(tokens, key=lambda token: token[1]):
            if text is None:
                parts[-1] += run
            else:
                parts.append([])
        before, *middle, after = (tuple(token_id for token_id, _, _ in part) for part in parts)
        has_types = is_pair and any(text == kind == 1 for _, text, kind in tokens)
        num_first_types = sum(kind == 0 for _, _, kind in parts[1]) if has_types else None
        return cls(before, middle[0] if middle else (), after, num_first_types)

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int]) -> list[int]:
        return [*self.before, *first, *self.between, *second, *self.after]

    def inside(self, token_ids: list[int]) -> list[int] | None:
        """The one text's tokens, or None if these do not have the frame."""
        start, end = len(self.before), len(token_ids) - len(self.after)
        ends = (*token_ids[:start], *token_ids[end:])
        return token_ids[start:end] if start <= end and ends == self.before + self.after else None

    def second_start(self, first: list[int]) -> int | None:
        """Where the tokens of type 1 begin, if there are any."""
        count = self.num_first_types
        return None if count is None else len(self.before) + len(first) + count


def cut_to_fit(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """Takes tokens from the end of whichever is longer, as tokenizers' `longest_first` does."""
    half = (room + (len(first) > len(second))) // 2
    first = first[: max(room - len(second), half)]
    return first, second[: room - len(first)]
