"""The parameters that chat and Responses share, and how they become a conversation."""

# ruff: noqa: RUF012 (pydantic copies a default for each instance)

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from tokenmill.errors import RequestError
from tokenmill.old_names import old_method
from tokenmill_api.dialects.validation import (
    LABEL,
    Alternatives,
    Effort,
    Fields,
    Hint,
    Items,
    Refusal,
    Schema,
    ToolName,
)
from tokenmill_api.prompting.conversation import Conversation
from tokenmill_api.prompting.served import ServedModel
from tokenmill_api.prompting.templates import Message
from tokenmill_api.prompting.thinking import Thinking, switch_by_effort
from tokenmill_api.prompting.tools import Tool, ToolUse

VERBOSITY = Hint("say in the prompt how long the reply should be", ("medium",))
_RESERVED = frozenset({"messages", "tools", "add_generation_prompt", "continue_final_message"})


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def as_tool(self) -> Tool:
        parameters = self.parameters
        if parameters and parameters.get("properties") == []:  # PHP's empty object
            parameters = parameters | {"properties": {}}
        return Tool(self.name, self.description, parameters, bool(self.strict))


class CacheOptions(Fields):
    """Hints, with no effect."""

    place = "prompt_cache_options."
    hints = {"prewarm": Hint("any request fills the prefix cache", (False,))}


class TemplateFields(Fields):
    chat_template_kwargs: dict[str, Any] = {}
    documents: Items[dict[str, Any]] = []
    add_generation_prompt: bool | None = None
    """On, unless `continue_final_message` is."""
    continue_final_message: bool = False

    def conversation(
        self,
        model: ServedModel,
        param: str,
        messages: Sequence[Message],
        tool_use: ToolUse | None,
        effort: tuple[str, Effort | None] = ("", None),
    ) -> Conversation:
        """`effort` is the parameter that states the reasoning effort, and its value."""
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError(
                "'continue_final_message' and 'add_generation_prompt' cannot both be true.",
                param="continue_final_message",
            )
        template = model.template(with_tools=tool_use is not None)
        thinking = switch_by_effort(template, effort[0], effort[1]) if effort[1] else Thinking({})
        return Conversation(
            param=param,
            messages=messages,
            tool_use=tool_use,
            variables=thinking.variables | self._variables(template.variables),
            add_generation_prompt=not self.continue_final_message
            and self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
            ignored=thinking.ignored,
        )

    def _variables(self, known: frozenset[str]) -> dict[str, Any]:
        if reserved := sorted(_RESERVED & self.chat_template_kwargs.keys()):
            message = f"'chat_template_kwargs' cannot set {reserved[0]!r}, which is a parameter."
            raise RequestError(message, param="chat_template_kwargs")
        if not self.documents:
            return self.chat_template_kwargs
        if "documents" not in known:
            message = "This model's chat template has no place for 'documents'."
            raise RequestError(message, param="documents")
        return self.chat_template_kwargs | {"documents": self.documents}


class ConversationFields(TemplateFields):
    top_logprobs: Alternatives | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    metadata: dict[str, Any] = {}
    prompt_cache_retention: str | None = None
    """A hint, with no effect."""
    prompt_cache_options: CacheOptions | None = None
    safety_identifier: str | None = None
    """A hint, with no effect."""

    hints: ClassVar[Mapping[str, Hint]] = {
        **dict.fromkeys(("metadata", "client_metadata", "safety_identifier"), LABEL),
        **dict.fromkeys(("prompt_cache_retention", "prompt_cache_options"), LABEL),
        "service_tier": Hint("there is one tier", ("auto", "default")),
    }
    refusals: ClassVar[Mapping[str, Refusal]] = {
        "moderation": Refusal("no moderation model is served"),
        "suffix": Refusal("text is not inserted, only continued", ("",)),
    }

    plan: ClassVar = old_method("tokenmill_api.compat.dialects:TurnRequest.plan")
