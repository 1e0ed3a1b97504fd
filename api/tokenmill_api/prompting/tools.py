"""The tools of a request, and how they are shown to a template that knows none."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import msgspec

from tokenmill.errors import RequestError
from tokenmill_api.parsing.syntax import HERMES, LLAMA3, CallFormat
from tokenmill_api.prompting.templates import ChatTemplate, Message

_TOOL_PROMPT = """\
You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON between these tags, once for each call:
<tool_call>
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>
Each result comes back between <tool_response> tags."""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    is_strict: bool = False

    def for_template(self) -> dict[str, Any]:
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        function = {key: value for key, value in fields.items() if value is not None}
        return {"type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class ToolUse:
    offered: Sequence[Tool]
    """Shown to the model."""
    callable: Sequence[Tool]
    is_required: bool
    is_parallel: bool

    @property
    def is_held(self) -> bool:
        """Whether the request makes a promise about calls that only a grammar can keep."""
        return (
            self.is_required
            or not self.is_parallel
            or len(self.callable) < len(self.offered)
            or any(tool.is_strict for tool in self.callable)
        )


def choose_tools(
    tools: Sequence[Tool],
    mode: Literal["none", "auto", "required", "named"],
    names: Sequence[str] | None,
    *,
    is_parallel: bool,
) -> ToolUse | None:
    """None when the reply can hold no call. `names` narrows the tools that it may call."""
    known = {tool.name for tool in tools}
    if len(known) < len(tools):
        raise RequestError("'tools' has two functions of the same name.", param="tools")
    if unknown := [name for name in names or () if name not in known]:
        message = f"'tool_choice' names the function {unknown[0]!r}, which is not in 'tools'."
        raise RequestError(message, param="tool_choice")
    chosen = known if names is None else set(names)
    is_required = mode in ("required", "named")
    if is_required and not chosen:
        raise RequestError("'tool_choice' asks for a call, but of no tool.", param="tool_choice")
    if mode == "none" or not chosen:
        return None
    callable_ = [tool for tool in tools if tool.name in chosen]
    return ToolUse(tools, callable_, is_required, is_parallel and mode != "named")


def call_for_template(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    """Templates expect the arguments as an object. A call that was cut short has only text."""
    parsed: dict[str, Any] | str
    try:
        parsed = msgspec.json.decode(arguments or "{}", type=dict)
    except (msgspec.DecodeError, RecursionError):
        parsed = arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed}}


def native_format(template: ChatTemplate) -> CallFormat | None:
    """None for a template without tools, or with a format that is not parsed here."""
    source = template.source
    if "tools" not in template.variables:
        return None
    if HERMES.opener in source:
        has_xml_arguments = "<function=" in source or "<arg_key>" in source
        return None if has_xml_arguments else HERMES
    return LLAMA3 if LLAMA3.opener in source or "ipython" in source else None


def with_one_call_each(messages: Sequence[Message]) -> list[Message]:
    """Llama 3's templates refuse a message with several calls."""
    split: list[Message] = []
    for message in messages:
        calls = message.get("tool_calls", ())
        split += [message | {"tool_calls": [call]} for call in calls] or [message]
    return split


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Calls go into the assistant's text, and each run of results into one user message."""
    written: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            written.append({"role": "user", "content": "\n".join(results)})
        else:
            written += map(_write_calls, run)
    return written


def with_tool_prompt(
    messages: Sequence[Message], tools: Sequence[Tool], *, as_system_message: bool
) -> list[Message]:
    listing = "\n".join(json.dumps(tool.for_template(), ensure_ascii=False) for tool in tools)
    prompt = _TOOL_PROMPT.format(tools=listing)
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{prompt}"}, *rest]
    if as_system_message:
        return [{"role": "system", "content": prompt}, *messages]
    return [first | {"content": f"{prompt}\n\n{first['content']}"}, *rest]


def _write_calls(message: Message) -> Message:
    parts = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls", ()):
        body = json.dumps(call["function"], ensure_ascii=False)
        parts.append(f"{HERMES.opener}\n{body}\n{HERMES.closer}")
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(parts)}
