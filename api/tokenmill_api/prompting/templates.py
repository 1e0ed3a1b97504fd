"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.formats.base import Message as Message
from tokenmill_api.parsing.formats.registry import format_of
from tokenmill_api.prompting.fitting import Fit

_CUT = "TOKENMILL_CONTINUES_HERE"


class TemplateError(Exception):
    """A template cannot be compiled, or refuses a conversation."""


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], reply_format: Format | None = None
    ) -> None:
        """`reply_format` overrides the one that the source shows."""
        environment = _environment()
        try:
            tree = environment.parse(source)
            self.variables = frozenset(name.name for name in tree.find_all(nodes.Name))
            self._template = environment.from_string(tree, globals=dict(special_tokens))
        except jinja2.TemplateError as error:
            raise TemplateError(str(error)) from error
        self.source = source
        self.known_format = reply_format or format_of(source)

    @cached_property
    def fit(self) -> Fit:
        """How a conversation must change for this template."""
        return Fit(self._try, self.known_format)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        unset = {"tools": None, "documents": None, "add_generation_prompt": False}
        try:
            return self._template.render({**unset, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(str(error) or type(error).__name__) from error

    def render_unfinished(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        fit: Callable[[Sequence[Message]], Sequence[Message]] = list,
    ) -> str:
        """The text up to the end of the last message's content, for the model to continue."""
        *earlier, last = messages
        marked = [*earlier, last | {"content": f"{last['content']}{_CUT} "}]
        text = self.render(fit(marked), variables)
        head, found, tail = text.rpartition(_CUT)
        if not found:
            raise TemplateError("it leaves out the final message, so there is none to continue")
        # A template that trimmed the space behind the mark would have trimmed the content's own.
        return head if tail.startswith(" ") else head.rstrip()

    @cached_property
    def takes_system_message(self) -> bool:
        probe = [{"role": "system", "content": _CUT}, {"role": "user", "content": "Hello"}]
        return _CUT in self._try(probe, {})

    def _try(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt, or nothing if the template refuses."""
        try:
            return self.render(messages, {"add_generation_prompt": True, **variables})
        except TemplateError:
            return ""


def load_templates(
    tokenizer_config: Mapping[str, Any], reply_format: Format | None = None
) -> dict[str, ChatTemplate]:
    """Those that a conversation can select, by name: `default` and `tool_use`."""
    sources = tokenizer_config.get("chat_template") or {}
    if isinstance(sources, str):
        sources = {"default": sources}
    elif isinstance(sources, list):
        sources = {entry["name"]: entry["template"] for entry in sources}
    special_tokens = {
        name: text
        for name, text in tokenizer_config.items()
        if name.endswith("_token") and isinstance(text, str)
    }
    names = sources.keys() & {"default", "tool_use"}
    return {name: ChatTemplate(sources[name], special_tokens, reply_format) for name in names}


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
