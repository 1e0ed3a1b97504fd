"""The body of a Responses request."""

# ruff: noqa: RUF012 (pydantic copies a default for each instance)

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from pydantic import Field

from tokenmill.errors import RequestError
from tokenmill.jobs import Announcement
from tokenmill_api import limits
from tokenmill_api.dialects.generation import Delivery, Generation
from tokenmill_api.dialects.openai.conversation import (
    VERBOSITY,
    ConversationFields,
    Effort,
    Function,
)
from tokenmill_api.dialects.openai.fields import JsonSchema, standard_format
from tokenmill_api.dialects.openai.request import OpenAIRequest
from tokenmill_api.dialects.rendering import VIEW_VERSION, encode
from tokenmill_api.dialects.responses.items import InputItem, Item, MessageItem, as_messages
from tokenmill_api.dialects.responses.view import ResponseView
from tokenmill_api.dialects.validation import Count, Entries, Fields, Items, Refusal
from tokenmill_api.prompting.served import ServedModel
from tokenmill_api.prompting.templates import Message
from tokenmill_api.prompting.tools import ToolUse, choose_tools

_LOGPROBS = "message.output_text.logprobs"
# An event has the status that the response shows, which is not always its job's.
_ANNOUNCEMENT = Announcement("response", "resp_", {"cut_short": "incomplete", "expired": "failed"})
_NO_SUMMARY = Refusal("the thought is returned whole", ("auto",))
_PLATFORM = Refusal("it is a feature of OpenAI's platform", ({},))


class _Typed(Fields):
    type: Literal["function"]


class FunctionTool(Function, _Typed):
    """Its type is checked first, so that a hosted tool is refused for that."""

    refusals = {"defer_loading": Refusal("there is no tool search", (False,))}


class NamedFunction(_Typed):
    name: str


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedFunction]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"

    def echoed(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"type": self.type}
        return self.model_dump(by_alias=True, exclude_none=True)


class TextOptions(Fields):
    format: TextFormat = TextFormat()

    refusals = {"verbosity": VERBOSITY}


class ReasoningOptions(Fields):
    effort: Effort | None = None

    refusals = {
        "summary": _NO_SUMMARY,
        "generate_summary": _NO_SUMMARY,
        "context": Refusal("the chat template chooses the thoughts to keep", ("auto",)),
        "mode": Refusal("there is one mode", ("standard",)),
        "experimental": _PLATFORM,
    }


class ResponseRequest(ConversationFields, OpenAIRequest):
    input: str | Annotated[Items[InputItem], Field(max_length=limits.MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    background: bool = False
    store: bool = True
    max_output_tokens: Count | None = None
    include: Items[str] = []
    """`message.output_text.logprobs` turns logprobs on."""
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: Items[FunctionTool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[NamedFunction | AllowedFunctions, Field(discriminator="type")]
    ) = "auto"
    max_tool_calls: Count | None = None
    """Limits only hosted tools, of which there are none."""
    metadata: Entries[str] = {}

    refusals: ClassVar[Mapping[str, Refusal]] = {
        **OpenAIRequest.refusals,
        **ConversationFields.refusals,
        "n": Refusal("a Response has one output", (1,)),
        "echo": Refusal("use /v1/completions", (False,)),
        "max_tokens": Refusal("use 'max_output_tokens'"),
        "max_completion_tokens": Refusal("use 'max_output_tokens'"),
        "logprobs": Refusal(f"put '{_LOGPROBS}' in 'include'", (False,)),
        "response_format": Refusal("use 'text.format'"),
        "reasoning_effort": Refusal("use 'reasoning.effort'"),
        "truncation": Refusal("use 'truncate_prompt_tokens'", ("disabled",)),
        "conversation": Refusal("use 'previous_response_id'"),
        "prompt": Refusal("there are no stored prompts"),
        "context_management": Refusal("a context is never compacted", ([],)),
        "image": Refusal("only text is served", ({},)),
        "access_programs": _PLATFORM,
        "background_options": _PLATFORM,
        "storage_routing": _PLATFORM,
    }

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        request = super().parse(body)
        if request.background and not request.store:
            message = "'store' cannot be false with 'background': the reply could not be fetched."
            raise RequestError(message, param="store")
        return request

    def delivery(self) -> Delivery:
        return replace(super().delivery(), announcement=_ANNOUNCEMENT if self.background else None)

    def as_batch_row(self) -> Self:
        return self.model_copy(update={"store": False, "background": False})

    def translate(self, model: ServedModel, history: Sequence[dict[str, Any]]) -> Generation:
        items = [*map(_without_logprobs, history), *self._items()]
        effort = ("reasoning", self.reasoning.effort)
        talk = self.conversation(model, "input", self._messages(items), self._tool_use(), effort)
        wanted = self.text.format
        return self.generation(
            talk,
            output=self.output_format(standard_format("text", wanted.type, wanted)),
            length=self.reply_length(model, "max_output_tokens", self.max_output_tokens),
            view=ResponseView(
                version=VIEW_VERSION,
                include_reasoning=self.include_reasoning,
                **self.token_view_fields(),
                settings=self._settings(),
                input_items=msgspec.Raw(encode(items if self.store else [])),
            ),
            logprobs=(self.top_logprobs or 0) if _LOGPROBS in self.include else None,
        )

    def _items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [MessageItem(role="user", content=self.input).stored()]
        return [item.stored() for item in self.input]

    def _messages(self, items: list[Item]) -> list[Message]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += as_messages(items)
        if not messages:
            raise RequestError("'input' is required, and cannot be empty.", param="input")
        return messages

    def _tool_use(self) -> ToolUse | None:
        tools, choice = [tool.as_tool() for tool in self.tools], self.tool_choice
        is_parallel = self.parallel_tool_calls
        if isinstance(choice, NamedFunction):
            return choose_tools(tools, "named", [choice.name], is_parallel=is_parallel)
        if isinstance(choice, AllowedFunctions):
            names = [tool.name for tool in choice.tools]
            return choose_tools(tools, choice.mode, names, is_parallel=is_parallel)
        return choose_tools(tools, choice, None, is_parallel=is_parallel)

    def _settings(self) -> dict[str, Any]:
        repeated = {
            *("background", "store", "previous_response_id", "instructions", "metadata", "user"),
            *("max_output_tokens", "top_logprobs", "prompt_cache_key", "safety_identifier"),
            *("tools", "tool_choice", "parallel_tool_calls", "max_tool_calls", "reasoning"),
        }
        settings = self.model_dump(include=repeated)
        settings |= {"text": {"format": self.text.format.echoed()}, "truncation": "disabled"}
        return settings if self.top_p is None else settings | {"top_p": self.top_p}


def _without_logprobs(item: Item) -> Item:
    """They would be stored again with every later turn."""
    if item["type"] != "message" or item["role"] != "assistant":
        return item
    parts = [{k: v for k, v in part.items() if k != "logprobs"} for part in item["content"]]
    return item | {"content": parts}
