"""Release 1's requests, which converted themselves, and its one view for every dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec
from pydantic import BaseModel

from tokenmill_api.dialects import conversion
from tokenmill_api.dialects.chat import schema as chat
from tokenmill_api.dialects.completions import schema as completions
from tokenmill_api.dialects.conversion import Prepared
from tokenmill_api.dialects.generation import Generation, Length, Prompts
from tokenmill_api.dialects.lengths import fitted
from tokenmill_api.dialects.openai.chunks import ChunkView
from tokenmill_api.dialects.openai.conversation import ConversationFields
from tokenmill_api.dialects.openai.request import OpenAIRequest
from tokenmill_api.dialects.rendering import encode
from tokenmill_api.dialects.responses import schema as responses
from tokenmill_api.dialects.responses.tools import NamedTool
from tokenmill_api.dialects.responses.view import Callee
from tokenmill_api.dialects.validation import Refusal
from tokenmill_api.prompting.constraints import OutputFormat, blaming
from tokenmill_api.prompting.conversation import Conversation, ReplyPlan, plan_reply
from tokenmill_api.prompting.served import ServedModel

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


class View(ChunkView, frozen=True, kw_only=True):
    settings: dict[str, Any] = msgspec.field(default_factory=dict)
    input_items: msgspec.Raw = msgspec.Raw()
    callees: dict[str, Callee] = msgspec.field(default_factory=dict)
    has_locating_ids: bool = False


def decode_view(raw: bytes) -> View:
    return View.decode(raw)


class _Adapter(ModelMetaclass):
    """What a dialect has parsed counts as an instance of the adapter for its class."""

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, subclass: type) -> bool:
        adapted = cls.__bases__ if cls.__module__ == __name__ else ()
        live = tuple(base for base in adapted if base.__module__ != __name__)
        return type.__subclasscheck__(cls, subclass) or issubclass(subclass, live)


class Request(OpenAIRequest, metaclass=_Adapter):
    def translate(self, model: ServedModel, history: Sequence[dict[str, Any]]) -> Generation:
        raise NotImplementedError("this request converts itself, in `prepare`")

    def prepare(self, model: ServedModel, history: Sequence[dict[str, Any]]) -> Prepared:
        """Goes through `plan`, `convert` and `check_repeats`, which a subclass may override."""
        asked = self._asked(model, history)
        assert isinstance(asked, Generation)
        view, output = decode_view(encode(asked.view)), asked.output
        grammar, has_text, ignored = None, True, [*asked.ignored]
        if isinstance(asked.prompt, Conversation):
            assert isinstance(self, TurnRequest)
            talk = fitted(asked.prompt, asked, model)
            plan = self.plan(model, talk, None if self.output_format(None) else output)
            ignored += [*talk.ignored, *plan.ignored]
            prompts: Sequence[str | list[int]] = [plan.prompt]
            grammar, has_text = plan.grammar, plan.has_text
            view = view.with_syntax(plan.syntax)
            self.check_repeats(sum(len(text or "") for text in view.echo))
        else:
            prompts = asked.prompt.items
            if output:
                with blaming(output.param):
                    model.grammars.check(grammar := output.grammar)
        prepared = self.convert(
            model,
            prompts,
            param=asked.prompt.param,
            length=asked.length,
            grammar=grammar,
            logprobs=asked.sampling.logprobs,
            echo_logprobs=asked.sampling.prompt_logprobs,
            has_text=has_text,
            view=view,
        )
        if asked.repeats_per_prompt_token:
            self.check_repeats(sum(map(len, prepared.prompts)) * asked.repeats_per_prompt_token)
        return replace(prepared, ignored=(*ignored, *prepared.ignored))

    def convert(
        self,
        model: ServedModel,
        prompts: Sequence[str | list[int]],
        *,
        param: str,
        length: Length,
        grammar: str | None,
        logprobs: int | None,
        echo_logprobs: int | None = None,
        has_text: bool = True,
        view: View,
    ) -> Prepared:
        filled = msgspec.structs.replace(
            view,
            **self.token_view_fields(),
            include_usage=self.stream_options.include_usage,
            continuous_usage=self.stream_options.continuous_usage_stats,
        )
        asked = self.generation(
            Prompts(param, prompts),
            length=length,
            output=OutputFormat(param, grammar) if grammar else None,
            view=filled,
            logprobs=logprobs,
            echo_logprobs=echo_logprobs,
        )
        if not has_text:
            model.prompts.check_ids(self.stop_token_ids, "stop_token_ids")
            asked = replace(asked, sampling=replace(asked.sampling, stop=(), stop_token_ids=()))
        return conversion.convert(asked, model)

    def check_repeats(self, num_values: int) -> None:
        conversion.check_repeats(self.n, num_values)


class TurnRequest(ConversationFields, Request):
    refusals: ClassVar[Mapping[str, Refusal]] = {**Request.refusals, **ConversationFields.refusals}

    def plan(
        self, model: ServedModel, talk: Conversation, standard: OutputFormat | None
    ) -> ReplyPlan:
        output = self.output_format(standard)
        return plan_reply(talk, output, model, skip_special_tokens=self.skip_special_tokens)


class ChatRequest(chat.ChatRequest, TurnRequest):
    pass


class CompletionRequest(completions.CompletionRequest, Request):
    pass


class NamedFunction(NamedTool):
    type: Literal["function"]
    name: str


class ResponseRequest(responses.ResponseRequest, TurnRequest):
    pass
