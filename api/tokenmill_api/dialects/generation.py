"""What a request asks for, in no endpoint's terms. Every dialect translates into these records.

Each field but the first few has a neutral default, so a dialect states only what it has.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tokenmill.jobs import Announcement
from tokenmill_api.dialects.rendering import ReplyView
from tokenmill_api.prompting.constraints import OutputFormat
from tokenmill_api.prompting.conversation import Conversation
from tokenmill_api.prompting.ignored import Ignored


@dataclass(frozen=True, slots=True, kw_only=True)
class Delivery:
    """Where a request goes, and how its reply comes back. It is known before the model is."""

    model: str | None = None
    is_streamed: bool = False
    is_background: bool = False
    """The client is answered at once, and comes back for the reply."""
    is_stored: bool = False
    """The reply can be fetched and continued by its own id."""
    continues: str | None = None
    """The id of the stored reply whose conversation comes first."""
    refers_to: Sequence[str] = ()
    """The ids of stored replies' items that stand in its input."""
    announcement: Announcement | None = None
    """The webhook event for its ending."""
    cache_key: str = ""
    """Requests that share it are sent to the same worker, whose cache they are likely to find."""


class Prompts(NamedTuple):
    """Text or token ids to continue as they are, without a chat template."""

    param: str
    """Where they came from."""
    items: Sequence[str | list[int]]


class Length(NamedTuple):
    """The limit on a reply's tokens, as one endpoint states it."""

    param: str
    stated: int | None
    default: int | None
    """None is all that the context has room for."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """As the client stated it. SamplingParams says what the fields mean."""

    n: int = 1
    seed: int | None = None
    """None draws one."""

    # None takes the model's own default.
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[str] = ()
    logits_processor_args: Mapping[str, dict[str, Any]] = field(default_factory=dict)

    min_tokens: int = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"


@dataclass(frozen=True, slots=True, kw_only=True)
class Generation:
    prompt: Prompts | Conversation
    length: Length
    view: ReplyView
    sampling: Sampling = field(default_factory=Sampling)
    output: OutputFormat | None = None
    add_special_tokens: bool = False
    truncate_prompt_tokens: int | None = None
    """Keeps this many of the prompt's last tokens. -1 keeps as many as fit."""
    cache_salt: str = ""
    repeats_per_prompt_token: int = 0
    """The values that each choice of the reply repeats for each token of its prompt."""
    ignored: Sequence[Ignored] = ()
