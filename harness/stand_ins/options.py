"""How a stand-in is started, and the ways in which it can misbehave."""

from dataclasses import dataclass
from enum import StrEnum


class Flaw(StrEnum):
    OTHER_TOKENIZER = "other-tokenizer"
    """Every id is read as the next one."""
    DROPS_SPLIT_IDS = "drops-split-ids"
    """Nothing is sent for a token that is only part of a character."""
    NO_ABORT = "no-abort"
    """A request runs to its end after its client has hung up."""
    NO_LOGPROBS = "no-logprobs"
    """They are left out, without an error."""
    PROCESSED_LOGPROBS = "processed-logprobs"
    """They are taken after the bias, the penalties and the temperature."""
    NO_BIAS = "no-bias"
    """`logit_bias` and `min_p` get a 400."""
    IGNORES_SEED = "ignores-seed"
    STALLS = "stalls"
    """Health and load are reported as usual, but no token is drawn."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    api_key: str | None = None
    token_seconds: float = 0.0
    context: int = 2048
    """As the engine's own flag states it. Not every engine lets a request reach it."""
    max_sequences: int = 64
    """Further requests wait."""
    flaws: frozenset[Flaw] = frozenset()
    weights: int = 0
    """Another number gives another model, with another name."""

    incremental: bool = False
    """SGLang's --incremental-streaming-output."""
    deterministic: bool = False
    """SGLang's --enable-deterministic-inference."""
    grammar_backend: str = "xgrammar"
    """SGLang's --grammar-backend."""
