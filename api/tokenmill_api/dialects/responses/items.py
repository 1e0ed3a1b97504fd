"""The items of a Response's input, as they are sent and as they are stored."""

# ruff: noqa: RUF012 (pydantic copies a default for each instance)

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypeAlias

import msgspec
from pydantic import Discriminator, Field, Tag, model_validator

from tokenmill.jobs import Job
from tokenmill_api.dialects.responses.ids import ID_PREFIXES, item_id
from tokenmill_api.dialects.responses.tools import Tools, echoed
from tokenmill_api.dialects.responses.view import ResponseView
from tokenmill_api.dialects.validation import Fields, Items, require
from tokenmill_api.prompting.tools import UNSEEN

Item: TypeAlias = dict[str, Any]
"""In the form in which the API returns it."""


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

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "assistant":
            require(self, "content")
        return self

    def stored(self) -> Item:
        texts = _texts(self.content)
        if self.role == "assistant":
            parts = [{"type": "output_text", "text": text, "annotations": []} for text in texts]
        else:
            parts = [{"type": "input_text", "text": text} for text in texts]
        return _stored(self.type, self.id, role=self.role, content=parts)


class AgentPayload(Fields):
    """Only OpenAI's models encrypt it. Ours wrote it as an argument of a call."""

    type: Literal["encrypted_content"]
    text: str = Field(alias="encrypted_content")


class AgentMessageItem(Fields):
    """From another of Codex's agents. Its text says which."""

    type: Literal["agent_message"]
    id: str | None = None
    content: Items[Annotated[InputText | AgentPayload, Field(discriminator="type")]]

    def stored(self) -> Item:
        return MessageItem(id=self.id, role="user", content="".join(_texts(self.content))).stored()


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    id: str | None = None
    content: Content = []
    summary: Content = []

    def stored(self) -> Item:
        content = [{"type": "reasoning_text", "text": text} for text in _texts(self.content)]
        summary = [{"type": "summary_text", "text": text} for text in _texts(self.summary)]
        return _stored(self.type, self.id, content=content, summary=summary)


class _CallItem(Fields):
    id: str | None = None
    call_id: str
    name: str
    namespace: str | None = None

    def _callee(self) -> dict[str, str]:
        return self.model_dump(include={"call_id", "name", "namespace"}, exclude_none=True)


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str = ""

    def stored(self) -> Item:
        return _stored(self.type, self.id, **self._callee(), arguments=self.arguments)


class CustomToolCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str = ""

    def stored(self) -> Item:
        return _stored(self.type, self.id, **self._callee(), input=self.input)


class MediaPart(Fields):
    type: Literal["input_image", "input_file"]

    @property
    def text(self) -> str:
        return UNSEEN


class FunctionOutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    id: str | None = None
    call_id: str
    output: (
        str | Items[Annotated[InputText | InputRefusal | MediaPart, Field(discriminator="type")]]
    ) = ""

    def stored(self) -> Item:
        output = "".join(_texts(self.output))
        return _stored(self.type, self.id, call_id=self.call_id, output=output)


class _SearchItem(Fields):
    id: str | None = None
    call_id: str | None = None
    execution: Literal["server", "client"] = "client"

    def _search(self) -> dict[str, str | None]:
        """A search that OpenAI ran has no call to answer."""
        return {"call_id": self.call_id, "execution": self.execution if self.call_id else "server"}


class ToolSearchCallItem(_SearchItem):
    type: Literal["tool_search_call"]
    arguments: Any = {}

    def stored(self) -> Item:
        return _stored(self.type, self.id, **self._search(), arguments=self.arguments)


class ToolSearchOutputItem(_SearchItem):
    type: Literal["tool_search_output"]
    tools: Tools = []

    def stored(self) -> Item:
        return _stored(self.type, self.id, **self._search(), tools=echoed(self.tools))


class AdditionalToolsItem(Fields):
    type: Literal["additional_tools"]
    id: str | None = None
    tools: Tools = []

    def stored(self) -> Item:
        return _stored(self.type, self.id, role="developer", tools=echoed(self.tools))


class ItemReference(Fields):
    type: Literal["item_reference"] = "item_reference"
    id: str


class WebSearchItem(Fields):
    """From a turn that OpenAI served. It has no results, so nothing is lost without it."""

    type: Literal["web_search_call"]


def _item_type(item: Any) -> str | None:
    if not isinstance(item, dict):
        return getattr(item, "type", None)
    is_reference = "id" in item and "role" not in item and "content" not in item
    return str(item.get("type") or ("item_reference" if is_reference else "message"))


InputItem: TypeAlias = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[AgentMessageItem, Tag("agent_message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionOutputItem, Tag("function_call_output")]
    | Annotated[CustomToolCallItem, Tag("custom_tool_call")]
    | Annotated[FunctionOutputItem, Tag("custom_tool_call_output")]
    | Annotated[ToolSearchCallItem, Tag("tool_search_call")]
    | Annotated[ToolSearchOutputItem, Tag("tool_search_output")]
    | Annotated[AdditionalToolsItem, Tag("additional_tools")]
    | Annotated[ItemReference, Tag("item_reference")]
    | Annotated[WebSearchItem, Tag("web_search_call")],
    Discriminator(
        _item_type,
        custom_error_type="item",
        custom_error_message=(
            f"An item is an object whose type is one of {', '.join(ID_PREFIXES)}, item_reference"
        ),
    ),
]


def input_items(job: Job, view: bytes) -> list[Item]:
    """The whole input of a view that has no `place`, with history and without instructions."""
    stored = ResponseView.decode(view)
    items = msgspec.json.decode(stored.input_items or b"[]", type=list[Item])
    taken: set[str | None] = {None, ""}
    for index, item in enumerate(items):
        if item["id"] in taken:  # a listing is paged by id, so each needs its own
            is_locating = stored.has_locating_ids
            item["id"] = item_id(
                item["type"], job.id, index, is_input=True, is_locating=is_locating
            )
        taken.add(item["id"])
    return items


def _stored(kind: str, given_id: str | None, **fields: Any) -> Item:
    return {"id": given_id, "type": kind, "status": "completed", **fields}


def _texts(
    content: str | Sequence[InputText | InputRefusal | MediaPart | AgentPayload],
) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]
