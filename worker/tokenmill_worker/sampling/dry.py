"""The DRY plugin: penalises a token by the length of the repeat that it would extend."""

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import torch

from tokenmill.dry import LONGEST_MATCH, DryArguments
from tokenmill.plugins import ModelCard, Row

_LARGEST_PENALTY = 1e30  # finite in float32, so a token that a grammar requires can still be drawn


class DryProcessor:
    def __init__(self, card: ModelCard) -> None:
        self._token_bytes = card.tokenizer.token_bytes

    def __call__(self, logits: torch.Tensor, rows: Sequence[Row[DryArguments]]) -> None:
        found = [
            (index, token_id, penalty)
            for index, row in enumerate(rows)
            for token_id, penalty in self._penalties(row).items()
        ]
        if found:
            indices, token_ids, penalties = zip(*found, strict=True)
            logits[list(indices), list(token_ids)] -= logits.new_tensor(penalties)

    def _penalties(self, row: Row[DryArguments]) -> dict[int, float]:
        arguments = row.arguments
        breakers = [breaker.encode() for breaker in arguments.sequence_breakers]

        def breaks(token_id: int) -> bool:
            text = self._token_bytes(token_id)
            return any(breaker in text for breaker in breakers)

        lengths = _repeat_lengths(row.token_ids[-arguments.window :], breaks)
        return {
            token_id: min(arguments.multiplier * arguments.base**excess, _LARGEST_PENALTY)
            for token_id, length in lengths.items()
            if (excess := length - arguments.allowed_length) >= 0 and not breaks(token_id)
        }


def _repeat_lengths(tokens: npt.NDArray[np.int32], breaks: Callable[[int], bool]) -> dict[int, int]:
    """For each token, the longest ending of `tokens` that it has followed before."""
    lengths: dict[int, int] = {}
    followers = np.arange(1, len(tokens))
    for length in range(1, min(LONGEST_MATCH + 1, len(tokens))):
        token_id = int(tokens[-length])
        followers = followers[followers >= length]
        followers = followers[tokens[followers - length] == token_id]
        if not len(followers) or breaks(token_id):
            break
        lengths |= dict.fromkeys(np.unique(tokens[followers]).tolist(), length)
    return lengths
