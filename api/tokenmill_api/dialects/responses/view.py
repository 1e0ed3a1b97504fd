"""What is stored beside a Response's job."""

from typing import Any, Literal

import msgspec

from tokenmill_api.dialects.openai.rendering import TokenView

CALLEES_VERSION = 3
"""Of a view with `callees`. An older front end would render their calls as plain functions'."""
COMPACT_VERSION = 4
"""Of a view with `place` or `num_prompt_tokens`. An older front end would find no input."""


class Place(msgspec.Struct, frozen=True, array_like=True):
    """Where a response's input ends, in a conversation that is stored apart from its jobs."""

    conversation: str
    part: str


class Callee(msgspec.Struct, frozen=True, array_like=True):
    """The tool that a function of the model's stands for."""

    item_type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    namespace: str
    name: str


class ResponseView(TokenView, frozen=True, kw_only=True):
    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    """The fields that a Response repeats from its request."""
    input_items: msgspec.Raw = msgspec.Raw()
    """Its input, left as JSON since rendering never reads it."""
    place: Place | None = None
    """Takes the place of `input_items` in a stored response that continues another."""
    callees: dict[str, Callee] = msgspec.field(default_factory=dict)
    has_locating_ids: bool = False
    """Its items' ids name the job. Release 1's do not."""
