"""The items of a Response's input: as they are sent, as they are stored, and as messages."""

# ruff: noqa: RUF012 (pydantic copies a default for each instance)

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from pydantic import Discriminator, Field, Tag

from tokenmill.errors import RequestError
from tokenmill.jobs import Job
from tokenmill_api.dialects.openai.conversation import with_reasoning
from tokenmill_api.dialects.rendering import derived_id
from tokenmill_api.dialects.responses.view import ResponseView
from tokenmill_api.dialects.validation import Fields, Items
from tokenmill_api.prompting.templates import Message
from tokenmill_api.prompting.tools import call_for_template

Item: TypeAlias = dict[str, Any]
"""In the form in which the API returns it."""

ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
}


class InputText(Fields):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class InputRefusal(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Content: TypeAlias = str | Items[Annotated[InputText | InputRefusal, Field(discriminator="type")]]


class MessageItem(Fields):
    type: Literal["message"] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""

    def stored(self) -> Item:
        texts = _texts(self.content)
        if self.role == "assistant":
            parts = [{"type": "output_text", "text": text, "annotations": []} for text in texts]
        else:
            parts = [{"type": "input_text", "text": text} for text in texts]
        return _stored(self.type, self.id, role=self.role, content=parts)


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    id: str | None = None
    content: Content = []
    summary: Content = []

    def stored(self) -> Item:
        content = [{"type": "reasoning_text", "text": text} for text in _texts(self.content)]
        summary = [{"type": "summary_text", "text": text} for text in _texts(self.summary)]
        return _stored(self.type, self.id, content=content, summary=summary)


class FunctionCallItem(Fields):
    type: Literal["function_call"]
    id: str | None = None
    call_id: str
    name: str
    arguments: str = ""

    def stored(self) -> Item:
        call = {"call_id": self.call_id, "name": self.name, "arguments": self.arguments}
        return _stored(self.type, self.id, **call)


class FunctionOutputItem(Fields):
    type: Literal["function_call_output"]
    id: str | None = None
    call_id: str
    output: Content = ""

    def stored(self) -> Item:
        output = "".join(_texts(self.output))
        return _stored(self.type, self.id, call_id=self.call_id, output=output)


def _item_type(item: Any) -> str | None:
    return str(item.get("type") or "message") if isinstance(item, dict) else None


InputItem: TypeAlias = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionOutputItem, Tag("function_call_output")],
    Discriminator(
        _item_type,
        custom_error_type="item",
        custom_error_message=f"An item is an object whose type is one of {', '.join(ID_PREFIXES)}",
    ),
]


def input_items(job: Job, view: bytes) -> list[Item]:
    """A stored response's whole input, with its history and without its instructions."""
    items = msgspec.json.decode(ResponseView.decode(view).input_items or b"[]", type=list[Item])
    taken: set[str | None] = {None, ""}
    for index, item in enumerate(items):
        if item["id"] in taken:  # a listing is paged by id, so each needs its own
            item["id"] = derived_id(ID_PREFIXES[item["type"]], job.id, "input", index)
        taken.add(item["id"])
    return items


def as_messages(items: Sequence[Item]) -> list[Message]:
    """The thought, text and calls of one turn are separate items, but make one message."""
    messages: list[Message] = []
    names: dict[str, str] = {}
    for item in items:
        if item["type"] == "function_call_output":
            messages.append(_result(item, names))
        elif item["type"] == "message" and item["role"] != "assistant":
            role = "user" if item["role"] == "user" else "system"
            messages.append({"role": role, "content": _joined(item["content"])})
        else:
            if not (messages and _continues(messages[-1], item)):
                messages.append({"role": "assistant", "content": ""})
            messages[-1] = _extended(messages[-1], item)
            if item["type"] == "function_call":
                names[item["call_id"]] = item["name"]
    return messages


def _continues(message: Message, item: Item) -> bool:
    if message["role"] != "assistant" or item["type"] == "reasoning":
        return False
    return item["type"] == "function_call" or "tool_calls" in message or not message["content"]


def _extended(message: Message, item: Item) -> Message:
    if item["type"] == "reasoning":
        return with_reasoning(message, _joined(item["content"] or item["summary"]))
    if item["type"] == "message":
        message["content"] += _joined(item["content"])
    else:
        call = call_for_template(item["call_id"], item["name"], item["arguments"])
        message.setdefault("tool_calls", []).append(call)
    return message


def _result(item: Item, names: dict[str, str]) -> Message:
    call_id = item["call_id"]
    if call_id not in names:
        message = f"'input' has the output of call {call_id[:64]!r}, but no such call before it."
        raise RequestError(message, param="input")
    name = names[call_id]
    return {"role": "tool", "content": item["output"], "name": name, "tool_call_id": call_id}


def _stored(kind: str, item_id: str | None, **fields: Any) -> Item:
    return {"id": item_id, "type": kind, "status": "completed", **fields}


def _texts(content: Content) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


def _joined(parts: list[dict[str, Any]]) -> str:
    return "".join(part["text"] for part in parts)
