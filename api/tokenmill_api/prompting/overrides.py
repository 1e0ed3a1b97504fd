"""An operator's chat templates and reply formats, in place of those that the models bring."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tokenmill.catalog import ModelCard, split_model
from tokenmill.errors import StartupError
from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.formats.registry import FORMATS
from tokenmill_api.prompting.templates import ChatTemplate, TemplateError


def read_chat_templates(values: Sequence[str], models: Sequence[str]) -> dict[str, str]:
    """The source for each served name that has one. `models` are the values of `--model`."""
    paths = _by_model("--chat-template", values, models)
    return {name: _read_template(Path(path)) for name, path in paths.items()}


def find_reply_formats(values: Sequence[str], models: Sequence[str]) -> dict[str, Format]:
    chosen = _by_model("--reply-format", values, models)
    if unknown := [value for value in chosen.values() if value not in FORMATS]:
        known = ", ".join(sorted(FORMATS))
        raise StartupError(f"--reply-format {unknown[0]!r} is none of these: {known}")
    return {name: FORMATS[value] for name, value in chosen.items()}


def with_chat_template(card: ModelCard, source: str | None) -> ModelCard:
    """It takes the place of the named templates too."""
    if source is None:
        return card
    return replace(card, tokenizer_config=card.tokenizer_config | {"chat_template": source})


def values_for(model: str, values: Sequence[str]) -> list[str]:
    """Of either flag's values, those that are for all models or for this one."""
    return [value for value in values if _split(value)[0] in ("", split_model(model)[0])]


def _split(value: str) -> tuple[str, str]:
    """The name is empty in a value for all models."""
    name, separator, rest = value.partition("=")
    return (name, rest) if separator and not Path(value).is_file() else ("", value)


def _by_model(flag: str, values: Sequence[str], models: Sequence[str]) -> dict[str, str]:
    """A value that names its model goes before one for all."""
    names = [split_model(model)[0] for model in models]
    stated: dict[str | None, str] = {}
    for value in values:
        name, rest = _split(value)
        if rest != value and name not in names:
            raise StartupError(f"{flag} names {name!r}, but the models are: {', '.join(names)}")
        if stated.setdefault(name or None, rest) != rest:
            raise StartupError(f"{flag} is given twice for {name or 'all models'}")
    return {
        name: stated.get(name, stated.get(None, "")) for name in names if {name, None} & {*stated}
    }


def _read_template(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
        variables = ChatTemplate(source, {}).variables
    except OSError as error:
        raise StartupError(f"--chat-template {path} cannot be read: {error.strerror}") from error
    except (UnicodeError, TemplateError) as error:
        raise StartupError(
            f"--chat-template {path} is no Jinja template in UTF-8: {error}"
        ) from error
    if "messages" not in variables:
        raise StartupError(
            f"--chat-template {path} never reads 'messages', so it is no chat template"
        )
    return source
