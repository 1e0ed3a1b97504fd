"""The grammars that hold a reply to the user's format, to valid tool calls, or to either."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tokenmill import grammar
from tokenmill.errors import RequestError
from tokenmill.tokenizer import Tokenizer
from tokenmill_api.limits import MAX_HELD_CALLS
from tokenmill_api.parsing.syntax import THINK_CLOSER, THINK_OPENER, CallFormat
from tokenmill_api.prompting.tools import Tool, ToolUse

ANY_OBJECT = {"type": "object"}
_CLOSED = {"additionalProperties": False}
_NO_ARGUMENTS = {"type": "object", "properties": {}, **_CLOSED}
_PLAIN_KEYWORDS = frozenset(
    {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}
)
_ANYTHING = "(?s:.*)"


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """What the user asks the reply's text to follow."""

    param: str
    grammar: str
    schema: dict[str, Any] | None = None
    """Set when the format is JSON, which cannot be mistaken for a thought or a call."""


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns a fault in a grammar into the refusal of the parameter that it came from."""
    try:
        yield
    except grammar.GrammarError as error:
        raise RequestError(f"'{param}' cannot be enforced: {error}", param=param) from None


def json_format(param: str, schema: dict[str, Any] | None) -> OutputFormat:
    """None asks for any object."""
    with blaming(param):
        return OutputFormat(
            param, grammar.json_grammar(schema), ANY_OBJECT if schema is None else schema
        )


class ReplyGrammar:
    """Writes llguidance's Lark, in which an added token must be named by its id."""

    def __init__(self, tokenizer: Tokenizer, *, is_thought_open: bool) -> None:
        self._tokenizer = tokenizer
        self._is_thought_open = is_thought_open
        self.allows_thought = self._is_token(THINK_OPENER) and self._is_token(THINK_CLOSER)
        """Only a model that was trained on the tags can be trusted to close them."""

    def for_json(self, schema: dict[str, Any]) -> str:
        return self._write([f"answer: {grammar.embedded_json(schema)}"])

    def for_calls(self, use: ToolUse, form: CallFormat, schema: dict[str, Any] | None) -> str:
        """With a `schema`, a reply that makes no call is JSON that follows it."""
        rules = [f"opener: {self._marker(form.opener)}", *self._call_rules(use, form)]
        more = f" (SEPARATOR call){{0,{MAX_HELD_CALLS - 1}}}" if use.is_parallel else ""
        separator = rf"/{form.separator}[ \n]?/" if form.separator else r'"\n"'
        rules += [f"more:{more}", f"SEPARATOR: {separator}"]
        if use.is_required:
            rules += ["answer: call more"]
        elif schema is not None:
            rules += ["answer: opener body more | json", f"json: {grammar.embedded_json(schema)}"]
        else:
            rules += self._text_or_calls(use, form)
        return self._write(rules, ends_in_text=not use.is_required and schema is None)

    def _call_rules(self, use: ToolUse, form: CallFormat) -> list[str]:
        bodies = [f"body_{index}" for index in range(len(use.callable))]
        closing = f' "\\n"? {self._marker(form.closer)}' if form.closer else ""
        rules = [
            f"call: opener{'?' * form.is_opener_optional} body",
            f'body: ({" | ".join(bodies)}) "}}"{closing}',
        ]
        for body, tool in zip(bodies, use.callable, strict=True):
            head = rf'/\n?\{{"name": ?"{re.escape(tool.name)}", ?"{form.arguments_key}": ?/'
            arguments = _arguments_schema(tool) if use.is_required or tool.is_strict else ANY_OBJECT
            rules.append(f"{body}: {head} {grammar.embedded_json(arguments)}")
        return rules

    def _text_or_calls(self, use: ToolUse, form: CallFormat) -> list[str]:
        """Free text may hold anything but what the parser would take for the start of a call."""
        text = f"TEXT: {_without(form.opener)}"
        lead = "lead: TEXT? opener"
        if not self._is_token(form.opener):
            lead = f"lead[lazy]: /{_ANYTHING}/ {json.dumps(form.opener)}"
        if form.is_opener_optional:
            text += rf' & ~/\s*\{{\s*"name"{_ANYTHING}/'
            return ["answer: TEXT? | (lead? body) more", lead, text]
        if use.is_parallel:
            return [f"answer: (lead body){{0,{MAX_HELD_CALLS}}} TEXT?", lead, text]
        return ["answer: TEXT? | lead body", lead, text]

    def _write(self, rules: list[str], *, ends_in_text: bool = False) -> str:
        start = ["start: answer"]
        if self.allows_thought:
            thought = f"THOUGHT? {self._marker(THINK_CLOSER)}"
            thought += "" if ends_in_text else r" /\n{1,2}/?"
            if not self._is_thought_open:
                thought = f"({self._marker(THINK_OPENER)} {thought})?"
            start = [f"start: {thought} answer", f"THOUGHT: {_without(THINK_CLOSER)}"]
        return grammar.lark_grammar("\n".join(start + rules))

    def _is_token(self, text: str) -> bool:
        return self._tokenizer.token_id(text) is not None

    def _marker(self, text: str) -> str:
        token_id = self._tokenizer.token_id(text)
        return json.dumps(text) if token_id is None else f"<[{token_id}]>"


def _without(marker: str) -> str:
    escaped = re.escape(marker).replace("/", r"\/")
    return f"/(?s:.+)/ & ~/{_ANYTHING}{escaped}{_ANYTHING}/"


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    if not tool.parameters:
        return _NO_ARGUMENTS
    if tool.parameters.get("type", "object") != "object":
        raise grammar.GrammarError(f"the parameters of {tool.name!r} must have the type 'object'")
    return tool.parameters | ANY_OBJECT | (_CLOSED if _lists_every_key(tool.parameters) else {})


def _lists_every_key(schema: dict[str, Any]) -> bool:
    """JSON Schema allows other keys by default, but a function takes no arguments made up."""
    listed, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _PLAIN_KEYWORDS
        and isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in listed for key in required)
    )
