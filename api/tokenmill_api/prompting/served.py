"""What the front end keeps ready for each model that it serves."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tokenmill.catalog import ModelCard, open_model
from tokenmill.errors import RequestError, StartupError
from tokenmill.framing import Frame
from tokenmill.grammar import GrammarChecker, GrammarError
from tokenmill.plugins import Plugin, load_plugins
from tokenmill.pooler import Task
from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.prompting.fleet_context import FleetContext
from tokenmill_api.prompting.fleet_refusals import FleetRefusals
from tokenmill_api.prompting.overrides import (
    find_reply_formats,
    read_chat_templates,
    with_chat_template,
)
from tokenmill_api.prompting.prompts import PromptEncoder
from tokenmill_api.prompting.templates import ChatTemplate, TemplateError, load_templates

logger = logging.getLogger(__name__)

_DEFAULTED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_TASKS: dict[Task, tuple[str, str]] = {
    "generate": ("generate text", "/v1/chat/completions or /v1/completions"),
    "embed": ("make embeddings", "/v1/embeddings"),
    "rerank": ("rerank documents", "/v1/rerank"),
}


class ServedModel:
    """Safe to share between threads."""

    def __init__(
        self,
        card: ModelCard,
        plugins: Mapping[str, Plugin],
        memory_seconds: float = 0.0,
        engine: str = "builtin",
        reply_format: Format | None = None,
    ) -> None:
        """`memory_seconds` and `engine` are for what it knows of its fleet."""
        self.card = card
        self.fleet_context = FleetContext(card.context_length, memory_seconds)
        self.fleet_refusals = FleetRefusals(engine, memory_seconds)
        self.plugins = plugins
        self.grammars = GrammarChecker(card)
        self.frame = Frame()
        if card.pooler:
            self.frame = Frame.of(card)
        else:
            # Indexing holds the GIL, so on any thread it would stall the streams of a live server.
            with suppress(GrammarError):  # a request that has a grammar is told, and the rest work
                self.grammars.prepare()
        self.prompts = PromptEncoder(
            card.tokenizer, vocab_size=card.vocab_size, context_length=card.context_length
        )
        self.sampling_defaults = _sampling_defaults(card.generation_config)
        self.default_max_tokens: int | None = card.generation_config.get("max_new_tokens")
        try:
            self._templates = load_templates(card.tokenizer_config, reply_format)
            self._lack = "has no chat template"
        except TemplateError as error:
            self._templates = {}
            self._lack = f"has a chat template that does not compile ({error})"
        for name, template in self._templates.items():
            if template.fit.tools_place and not template.known_format:
                logger.warning(
                    "the chat template %r of %s has tools, but in no known format: calls that "
                    "are not required may come back as text, unless --reply-format names one",
                    name,
                    card.name,
                )

    def check_task(self, task: Task) -> None:
        if task != self.card.task:
            asked, (able, urls) = _TASKS[task][0], _TASKS[self.card.task]
            raise RequestError(
                f"The model {self.card.name!r} cannot {asked}. It can {able}, at {urls}.",
                param="model",
                code="unsupported_task",
            )

    def template(self, *, with_tools: bool) -> ChatTemplate:
        self.check_task("generate")
        for_tools = self._templates.get("tool_use") if with_tools else None
        template = for_tools or self._templates.get("default")
        if template is None:
            raise RequestError(
                f"The model {self.card.name!r} {self._lack}, so it cannot take messages. "
                "Use /v1/completions.",
                param="model",
            )
        return template


def open_models(
    names: Sequence[str],
    logits_processors: Sequence[str],
    max_model_len: int | None = None,
    memory_seconds: float = 0.0,
    engine: str = "builtin",
    *,
    chat_templates: Sequence[str] = (),
    reply_formats: Sequence[str] = (),
) -> list[ServedModel]:
    """The last two are the values of `--chat-template` and `--reply-format`."""
    plugins = load_plugins(logits_processors)
    sources = read_chat_templates(chat_templates, names)
    formats = find_reply_formats(reply_formats, names)
    cards = [open_model(name, max_model_len=max_model_len) for name in names]
    if len({card.pool for card in cards}) < len(cards):
        raise StartupError("--model names the same model twice")
    return [
        ServedModel(
            with_chat_template(card, sources.get(card.name)),
            plugins,
            memory_seconds,
            engine,
            formats.get(card.name),
        )
        for card in cards
    ]


def _sampling_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {name: config[name] for name in _DEFAULTED if config.get(name) is not None}
    return defaults | {"temperature": 0.0} if config.get("do_sample") is False else defaults
