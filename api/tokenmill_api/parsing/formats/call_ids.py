"""Renames the calls of earlier turns, for models that were trained on ids of one form."""

from collections.abc import Callable, Sequence
from itertools import count

from tokenmill_api.parsing.formats.base import Message


def with_call_ids(
    messages: Sequence[Message], rename: Callable[[str, str, int], str]
) -> list[Message]:
    """`rename` takes a call's id, its function, and its number in the conversation.

    A result follows the call with its id, or else the first call that still has no result.
    """
    numbers, renamed = count(), []
    unanswered: dict[str, list[str]] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = {}
            message = message | {"tool_calls": [dict(call) for call in calls]}
            for call in message["tool_calls"]:
                old = call["id"]
                call["id"] = rename(old, call["function"]["name"], next(numbers))
                unanswered.setdefault(old, []).append(call["id"])
        elif message["role"] == "tool":
            old = message.get("tool_call_id", "")
            key = old if old in unanswered else next(iter(unanswered), None)
            if key is None:
                new = rename(old, message.get("name", "unknown"), next(numbers))
            else:
                new = unanswered[key].pop(0)
                if not unanswered[key]:
                    del unanswered[key]
            message = message | {"tool_call_id": new}
        renamed.append(message)
    return renamed
