"""How to sample, or to pool: the forms that every endpoint's request is converted to."""

from typing import Any, Literal

import msgspec

GREEDY_TEMPERATURE = 1e-4
"""A temperature up to this counts as 0."""


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Validated and complete: a worker applies these values and adds no default of its own.

    The defaults below are the neutral values. Stored jobs omit them, so they never change.
    """

    max_tokens: int
    """For each choice. A choice also ends at the model's context length. 0 only scores."""
    seed: int
    """In [0, 2**64). A draw depends on the seed, the choice's index and the position."""
    is_seed_drawn: bool = False
    """The client gave no seed, so an attached engine, which may be slower with one, gets none."""
    n: int = 1
    """Choices for each prompt."""

    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 is off."""
    top_p: float = 1.0
    min_p: float = 0.0

    repetition_penalty: float = 1.0
    """Applies to the tokens of the prompt and the output."""
    presence_penalty: float = 0.0
    """Applies to the tokens of the output, as does `frequency_penalty`."""
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}

    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    """Token sequences that the output may not complete."""
    grammar: str | None = None
    """An llguidance grammar that the output must follow."""
    processors: dict[str, dict[str, Any]] = {}
    """The arguments for each installed logits processor that this request uses, by its name."""

    min_tokens: int = 0
    """Until then, stop tokens cannot be drawn and stop strings do not match."""
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    logprobs: int | None = None
    """None is off. A number, 0 too, is on and says how many alternatives to report."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens. These are always raw."""
    logprobs_mode: Literal["raw", "processed"] = "raw"

    @property
    def is_greedy(self) -> bool:
        return self.temperature <= GREEDY_TEMPERATURE


class PoolingParams(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """For a job that gets one vector for each prompt. The model's files say the rest."""

    dimensions: int | None = None
    """Keeps this many of a vector's first values."""
    skipped_tokens: int = 0
    """At the start of each prompt. The model reads them, but their states are not pooled."""
    second_starts: tuple[int, ...] = ()
    """Where the tokens of type 1 begin in each prompt, for a model that tells a pair's apart."""


NO_SAMPLING = SamplingParams(max_tokens=0, seed=0, temperature=0.0)
"""The `params` of a job that pools."""
