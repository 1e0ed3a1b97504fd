"""A reranker's input as the two texts that it is made of, and the reverse."""

from typing import NamedTuple

from tokenmill.catalog import ModelCard


class TypedIds(NamedTuple):
    token_ids: list[int]
    second_start: int
    """Where the tokens of type 1 begin. With none, it is their number."""


class PairFrame:
    """The special tokens around a query and a document, as in `[CLS] a [SEP] b [SEP]`."""

    def __init__(self, card: ModelCard) -> None:
        token_ids, texts, types = zip(*card.tokenizer.template(is_pair=True), strict=True)
        first, second = texts.index(0), texts.index(1)
        first_end, second_end = first + texts.count(0), second + texts.count(1)
        self._before = token_ids[:first]
        self._between = token_ids[first_end:second]
        self._after = token_ids[second_end:]
        self._num_first_types = types[first_end:second].count(0)
        self.has_types = types[second] == 1 and card.config.get("type_vocab_size", 0) > 1
        """Whether the model tells the two texts apart by their tokens' types."""

    def join(self, first: list[int], second: list[int]) -> TypedIds:
        token_ids = [*self._before, *first, *self._between, *second, *self._after]
        second_start = len(self._before) + len(first) + self._num_first_types
        return TypedIds(token_ids, second_start if self.has_types else len(token_ids))

    def split(self, pair: TypedIds) -> tuple[list[int], list[int]]:
        """Only where it `has_types`."""
        token_ids, first_end = pair.token_ids, pair.second_start - self._num_first_types
        second = token_ids[first_end + len(self._between) : len(token_ids) - len(self._after)]
        return token_ids[len(self._before) : first_end], second
