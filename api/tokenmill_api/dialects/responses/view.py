"""What is stored beside a Response's job."""

from typing import Any

import msgspec

from tokenmill_api.dialects.openai.rendering import TokenView


class ResponseView(TokenView, frozen=True, kw_only=True):
    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    """The fields that a Response repeats from its request."""
    input_items: msgspec.Raw = msgspec.Raw()
    """Its input, left as JSON since rendering never reads it."""
