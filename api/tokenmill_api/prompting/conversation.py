"""A conversation, from any dialect, becomes a prompt, a grammar and a reply syntax."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenmill.errors import RequestError
from tokenmill.tokenizer import Tokenizer
from tokenmill_api.parsing.syntax import (
    HERMES,
    LLAMA3,
    THINK_CLOSER,
    THINK_OPENER,
    CallFormat,
    CallSyntax,
    Syntax,
)
from tokenmill_api.prompting import tools
from tokenmill_api.prompting.constraints import OutputFormat, ReplyGrammar, blaming
from tokenmill_api.prompting.served import ServedModel
from tokenmill_api.prompting.templates import ChatTemplate, Message, TemplateError


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    param: str
    """Where the messages came from."""
    messages: Sequence[Message]
    tool_use: tools.ToolUse | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def template(self, model: ServedModel) -> ChatTemplate:
        return model.template(with_tools=self.tool_use is not None)


@dataclass(frozen=True, slots=True)
class ReplyPlan:
    prompt: str
    grammar: str | None
    syntax: Syntax
    has_text: bool
    """False where the reply can only be calls."""


def plan_reply(
    conversation: Conversation,
    output: OutputFormat | None,
    model: ServedModel,
    *,
    skip_special_tokens: bool,
) -> ReplyPlan:
    template, tokenizer = conversation.template(model), model.card.tokenizer
    prompt = write_prompt(conversation, template)
    use, form = conversation.tool_use, tools.native_format(template) or HERMES
    is_open = _is_thought_open(conversation, prompt)
    writer = ReplyGrammar(tokenizer, is_thought_open=is_open)
    grammar = _reply_grammar(use, form, output, writer, model)
    calls = None
    if use:
        names = tuple(tool.name for tool in use.callable)
        is_json = output is not None and not use.is_required
        calls = CallSyntax(format=form, names=names, is_held=bool(grammar), is_text_json=is_json)
    if output and output.schema is None:
        may_think = False
    else:
        may_think = writer.allows_thought or not (output or (use and use.is_required))
    markers = [THINK_OPENER, THINK_CLOSER] * may_think + [form.opener, form.closer] * bool(use)
    syntax = Syntax(
        reasoning=("open" if is_open else "optional") if may_think else "off",
        calls=calls,
        skipped_markers=_special_tokens(markers, tokenizer) if skip_special_tokens else {},
    )
    return ReplyPlan(prompt, grammar, syntax, has_text=not (use and use.is_required))


def write_prompt(conversation: Conversation, template: ChatTemplate) -> str:
    messages, use = conversation.messages, conversation.tool_use
    variables = {
        **conversation.variables,
        "add_generation_prompt": conversation.add_generation_prompt,
    }
    native = tools.native_format(template)
    if native is None:
        messages = tools.with_calls_as_text(messages)
        if use:
            as_system = template.takes_system_message
            messages = tools.with_tool_prompt(messages, use.offered, as_system_message=as_system)
    else:
        messages = tools.with_one_call_each(messages) if native is LLAMA3 else messages
        variables["tools"] = [tool.for_template() for tool in use.offered] if use else None
    render = template.render_unfinished if conversation.continue_final_message else template.render
    try:
        return render(messages, variables)
    except TemplateError as error:
        message = f"The model's chat template refuses '{conversation.param}': {error}"
        raise RequestError(message, param=conversation.param) from None


def _is_thought_open(conversation: Conversation, prompt: str) -> bool:
    if not conversation.continue_final_message:
        return prompt.rstrip().endswith(THINK_OPENER)
    final = conversation.messages[-1]["content"]
    return bool(final.lstrip().startswith(THINK_OPENER)) and THINK_CLOSER not in final


def _reply_grammar(
    use: tools.ToolUse | None,
    form: CallFormat,
    output: OutputFormat | None,
    writer: ReplyGrammar,
    model: ServedModel,
) -> str | None:
    grammar = None
    if output:
        if use and output.schema is None:
            message = f"'{output.param}' can be combined with 'tools' only when it asks for JSON."
            raise RequestError(message, param=output.param)
        with blaming(output.param):
            grammar = output.grammar
            if output.schema is not None and writer.allows_thought:
                grammar = writer.for_json(output.schema)
            model.grammars.check(grammar)
    if use and (use.is_held or output):
        with blaming("tools"):
            grammar = writer.for_calls(use, form, output.schema if output else None)
            model.grammars.check(grammar)
    return grammar


def _special_tokens(markers: Sequence[str], tokenizer: Tokenizer) -> dict[int, str]:
    found = {tokenizer.token_id(marker): marker for marker in markers}
    return {id_: found[id_] for id_ in found if id_ is not None and id_ in tokenizer.special_ids}
