"""A model whose logits are a hash of the whole context, so that a greedy replay is exact."""

import zlib
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.catalog import ModelCard

Logits: TypeAlias = NDArray[np.float64]

_WORDS = "the a of and to in is it was on wheel grain flour water turns slow".split()  # noqa: SIM905
_PALETTE = [*(f" {word}" for word in _WORDS), "true", "false", *'0158.,:"{}[]\n', *"é水鱻🦀"]
# A logit_bias of 100 lifts either above the palette.
_FLOOR_LOGIT, _EOS_LOGIT = -30.0, -45.0


class Model:
    """Left alone, it writes the tokens of a few dozen words and signs, and never stops."""

    def __init__(self, card: ModelCard, weights: int = 0) -> None:
        tokenizer = card.tokenizer
        found = {i for text in _PALETTE for i in tokenizer.encode(text, add_special_tokens=False)}
        self.palette = np.array(sorted(found - tokenizer.special_ids - card.eos_token_ids))
        self._weights = weights
        # No two are equal, so a mask that excludes the palette still leaves one best token.
        self._floor = _FLOOR_LOGIT - np.random.default_rng(0).random(card.vocab_size)
        self._floor[sorted(card.eos_token_ids)] += _EOS_LOGIT - _FLOOR_LOGIT

    def logits(self, context: Sequence[int]) -> Logits:
        digest = zlib.crc32(np.array(context, np.uint32).tobytes())
        noise = np.random.default_rng([self._weights, digest])
        logits = self._floor.copy()
        logits[self.palette] = noise.normal(scale=1.5, size=len(self.palette))
        return logits

    def logprobs(self, context: Sequence[int]) -> Logits:
        return log_softmax(self.logits(context))

    def greedy(self, prompt: Sequence[int], count: int) -> list[int]:
        context = list(prompt)
        for _ in range(count):
            context.append(int(self.logits(context).argmax()))
        return context[len(prompt) :]


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    return shifted - float(np.log(np.exp(shifted).sum()))
