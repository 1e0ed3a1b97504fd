"""The entries of a job's log. Every reply, streamed or whole, is a fold over these.

A log holds, for each prompt, one `Prefilled` ahead of anything from that prompt's choices; for each
choice, its `Token`s and then one `Finished`; and one `Ended`, last. Choices interleave. A job that
does not complete may reach `Ended` at any point.

The log of a job that pools holds one `Pooled` for each choice instead, in any order.
"""

from typing import Literal, TypeAlias

import msgspec

from tokenmill.jobs import Status

FinishReason: TypeAlias = Literal["stop", "length"]


class Logprobs(msgspec.Struct, frozen=True, array_like=True):
    """Of one position. All values are finite."""

    logprob: float
    rank: int
    """1 plus the number of tokens that are strictly more likely."""
    top_ids: list[int]
    """The alternatives, most likely first; the lower id wins a tie."""
    top_logprobs: list[float]


class Prefilled(msgspec.Struct, frozen=True, array_like=True, tag="p"):
    """A prompt has been read."""

    prompt: int
    cached_tokens: int
    logprobs: list[Logprobs] | None = None
    """One for each prompt token after the first, when `prompt_logprobs` is on."""
    weights: str = ""
    """As a `Token`'s."""


class Token(msgspec.Struct, frozen=True, array_like=True, tag="t"):
    """A generated token, the one that stops its choice included."""

    choice: int
    token_id: int
    text: str
    """What this token releases: no half character, and nothing that may yet be a stop string."""
    logprobs: Logprobs | None = None
    weights: str = ""
    """The digest of the weights that made this entry, if the log has not just named the same."""


class Finished(msgspec.Struct, frozen=True, array_like=True, tag="f"):
    """A choice is whole. Its last `Token` has released any text that was held back."""

    choice: int
    reason: FinishReason
    stop: str | int | None = None
    """The stop string or the entry of `stop_token_ids` that matched."""
    cached_tokens: int = 0
    """Of its prompt, from an engine that says so only at the end. Counted as `Prefilled`'s are."""


class Pooled(msgspec.Struct, frozen=True, array_like=True, tag="v"):
    """A choice's vector, which finishes it."""

    choice: int
    vector: bytes
    """Finite little-endian float32 values. A score is a vector of one."""
    weights: str = ""
    """As a `Token`'s."""


class Ended(msgspec.Struct, frozen=True, array_like=True, tag="e"):
    """The job's one ending."""

    status: Status
    code: str = ""
    message: str = ""
    at_ms: int = 0
    """The store's clock, stamped as the entry is written."""


Event: TypeAlias = Prefilled | Token | Finished | Pooled | Ended

encode_event = msgspec.json.Encoder().encode
decode_event = msgspec.json.Decoder[Event](Event).decode
