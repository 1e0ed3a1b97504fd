"""Release 1's view of call formats, in which every call is one JSON object between markers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenmill.tokenizer import Tokenizer
from tokenmill_api.parsing.formats.base import Demand, Message
from tokenmill_api.parsing.formats.hermes import HERMES
from tokenmill_api.parsing.formats.llama3 import LLAMA3
from tokenmill_api.parsing.markup.json_parts import JsonCall
from tokenmill_api.parsing.markup.parts import Series
from tokenmill_api.parsing.syntax import THINK, CallFormat
from tokenmill_api.prompting import repairs
from tokenmill_api.prompting.constraints import reply_grammar
from tokenmill_api.prompting.templates import ChatTemplate
from tokenmill_api.prompting.tools import ToolUse


class ReplyGrammar:
    def __init__(self, tokenizer: Tokenizer, *, is_thought_open: bool) -> None:
        self._tokenizer = tokenizer
        self.allows_thought = None not in map(tokenizer.token_id, (THINK.opener, THINK.closer))
        thought = THINK if self.allows_thought else None
        self._demand = Demand(thought=thought, is_thought_open=is_thought_open)

    def for_json(self, schema: dict[str, Any]) -> str:
        return reply_grammar(HERMES, replace(self._demand, schema=schema), self._tokenizer)

    def for_calls(self, use: ToolUse, form: CallFormat, schema: dict[str, Any] | None) -> str:
        call = Series("\n", JsonCall(form.arguments_key), "\n" * bool(form.closer))
        whole = replace(HERMES, calls=form, call=call, between=f"{form.separator}\n")
        demand = use.added_to(replace(self._demand, schema=schema))
        return reply_grammar(whole, demand, self._tokenizer)


def native_format(template: ChatTemplate) -> CallFormat | None:
    form = template.known_format
    return form.calls if form in (HERMES, LLAMA3) and "tools" in template.variables else None


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    return repairs.with_results_from_user(repairs.with_calls_written(messages, HERMES))
