"""The special tokens that a tokenizer puts around one text or a pair, and what fits among them."""

from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:  # the settings reach this module, and must stay quick to import
    from tokenmill.catalog import ModelCard


@dataclass(frozen=True, slots=True)
class Frame:
    """As in `[CLS] first [SEP] second [SEP]`. The default one adds nothing."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    num_first_types: int | None = None
    """Of `between`, the tokens that still have type 0. None if the second text has it too."""

    @classmethod
    def of(cls, card: "ModelCard") -> Self:
        """For a pair if the model reranks."""
        tokens = card.tokenizer.template(is_pair=card.task == "rerank")
        parts: list[list[tuple[int, int | None, int]]] = [[]]
        for text, run in groupby(tokens, key=lambda token: token[1]):
            if text is None:
                parts[-1] += run
            else:
                parts.append([])
        before, *middle, after = (tuple(token_id for token_id, _, _ in part) for part in parts)
        has_types = any(text == kind == 1 for _, text, kind in tokens)
        has_types &= card.config.get("type_vocab_size", 0) > 1
        num_first_types = sum(kind == 0 for _, _, kind in parts[1]) if has_types else None
        return cls(before, middle[0] if middle else (), after, num_first_types)

    @property
    def has_types(self) -> bool:
        """Whether the model tells the two texts apart by their tokens' types."""
        return self.num_first_types is not None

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

    def split(self, token_ids: list[int], second_start: int) -> tuple[list[int], list[int]]:
        """The two texts of a pair, in a frame that `has_types`."""
        first_end = second_start - (self.num_first_types or 0)
        second = token_ids[first_end + len(self.between) : len(token_ids) - len(self.after)]
        return token_ids[len(self.before) : first_end], second


def cut_to_fit(first: list[int], second: list[int], room: int) -> tuple[list[int], list[int]]:
    """Takes tokens from the end of whichever is longer, as tokenizers' `longest_first` does."""
    half = (room + (len(first) > len(second))) // 2
    first = first[: max(room - len(second), half)]
    return first, second[: room - len(first)]
