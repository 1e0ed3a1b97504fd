"""The items of a Response's output, and the events that open, extend and close each."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

from tokenmill_api.dialects.openai.packing import PackedList
from tokenmill_api.dialects.rendering import derived_id
from tokenmill_api.dialects.responses.ids import item_id
from tokenmill_api.dialects.responses.items import Item
from tokenmill_api.parsing.arguments import StringArgument, object_of

Update: TypeAlias = tuple[str, dict[str, Any]]
"""An event's type, less `response.`, and its fields."""


class OutputItem(ABC):
    type: ClassVar[str]

    def __init__(self, job_id: str, index: int, *, is_locating: bool = False) -> None:
        self.id = item_id(self.type, job_id, index, is_input=False, is_locating=is_locating)
        self.index = index
        self.status = "in_progress"
        self.parts: list[str] = []

    def whole(self) -> Item:
        return {"id": self.id, "type": self.type, "status": self.status, **self._fields()}

    def extend(self, text: str) -> list[Update]:
        self.parts.append(text)
        return [self.delta(text)]

    @abstractmethod
    def opening(self) -> list[Update]: ...

    @abstractmethod
    def delta(self, text: str) -> Update: ...

    @abstractmethod
    def closing(self) -> list[Update]: ...

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    def _about_item(self, event: str, **changes: Any) -> Update:
        return event, {"output_index": self.index, "item": self.whole() | changes}

    def _about(self, event: str, **fields: Any) -> Update:
        return event, {"item_id": self.id, "output_index": self.index, **fields}


class CallItem(OutputItem):
    type = "function_call"

    def __init__(
        self, job_id: str, index: int, name: str, namespace: str = "", *, is_locating: bool = False
    ) -> None:
        super().__init__(job_id, index, is_locating=is_locating)
        self._call_id = derived_id("call", job_id, 0, index)
        self._name = name
        self._callee = {"name": name} | ({"namespace": namespace} if namespace else {})

    def opening(self) -> list[Update]:
        return [self._about_item("output_item.added")]

    def delta(self, text: str) -> Update:
        return self._about("function_call_arguments.delta", delta=text)

    def closing(self) -> list[Update]:
        arguments = "".join(self.parts)
        done = self._about("function_call_arguments.done", name=self._name, arguments=arguments)
        return [done, self._about_item("output_item.done")]

    def _fields(self) -> dict[str, Any]:
        return {"call_id": self._call_id, **self._callee, "arguments": "".join(self.parts)}


class CustomCallItem(CallItem):
    """The model calls a function of one string, and the client gets that string."""

    type = "custom_tool_call"

    @cached_property
    def _input(self) -> StringArgument:
        return StringArgument()

    def extend(self, text: str) -> list[Update]:
        return super().extend(text) if (text := self._input.feed(text)) else []

    def delta(self, text: str) -> Update:
        return self._about("custom_tool_call_input.delta", delta=text)

    def closing(self) -> list[Update]:
        done = self._about("custom_tool_call_input.done", input="".join(self.parts))
        return [done, self._about_item("output_item.done")]

    def _fields(self) -> dict[str, Any]:
        return {"call_id": self._call_id, **self._callee, "input": "".join(self.parts)}


class SearchCallItem(CallItem):
    """Its arguments are an object, and no event streams them."""

    type = "tool_search_call"

    def extend(self, text: str) -> list[Update]:
        self.parts.append(text)
        return []

    def closing(self) -> list[Update]:
        return [self._about_item("output_item.done")]

    def _fields(self) -> dict[str, Any]:
        arguments = object_of("".join(self.parts))
        return {"call_id": self._call_id, "execution": "client", "arguments": arguments}


CALL_ITEMS = {kind.type: kind for kind in (CallItem, CustomCallItem, SearchCallItem)}


class _TextItem(OutputItem):
    """An item with one content part."""

    part_type: ClassVar[str]

    def opening(self) -> list[Update]:
        added = self._about("content_part.added", content_index=0, part=self._part())
        return [self._about_item("output_item.added", content=[]), added]

    def delta(self, text: str, **extras: Any) -> Update:
        return self._about(f"{self.part_type}.delta", content_index=0, delta=text, **extras)

    def closing(self) -> list[Update]:
        part = self._part()
        done = {key: part[key] for key in ("text", "logprobs") if key in part}
        return [
            self._about(f"{self.part_type}.done", content_index=0, **done),
            self._about("content_part.done", content_index=0, part=part),
            self._about_item("output_item.done"),
        ]

    def _part(self) -> dict[str, Any]:
        return {"type": self.part_type, "text": "".join(self.parts)}


class ThoughtItem(_TextItem):
    type = "reasoning"
    part_type = "reasoning_text"

    def _fields(self) -> dict[str, Any]:
        return {"summary": [], "content": [self._part()]}


class AnswerItem(_TextItem):
    type = "message"
    part_type = "output_text"

    def __init__(self, job_id: str, index: int, *, is_locating: bool = False) -> None:
        super().__init__(job_id, index, is_locating=is_locating)
        self.entries = PackedList()

    def _part(self) -> dict[str, Any]:
        return super()._part() | {"annotations": [], "logprobs": self.entries or []}

    def _fields(self) -> dict[str, Any]:
        return {"role": "assistant", "content": [self._part()]}
