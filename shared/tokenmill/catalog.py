"""Finds a model, on the hub or in a folder, and reads everything about it but its weights."""

import hashlib
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tokenmill.errors import StartupError
from tokenmill.fingerprint import exact_fingerprint, fingerprint
from tokenmill.model_config import (
    context_length_of,
    nested_configs,
    resolve_text_config,
    vocab_size_of,
)
from tokenmill.pooler import POOLER_FILES, POOLER_WEIGHTS, Pooler, Task, read_pooler
from tokenmill.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# Release 1 fetched none of these, and a cache that it filled must still serve without the hub.
_OPTIONAL_FILES = ("chat_template.json", "additional_chat_templates/*.jinja", *POOLER_FILES)
_METADATA_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    *_OPTIONAL_FILES,
]
_WEIGHT_INDEX = "model.safetensors.index.json"
_WEIGHT_FILES = ["model*.safetensors", _WEIGHT_INDEX, POOLER_WEIGHTS]
_FALLBACK_CONTEXT_LENGTH = 2048


@dataclass(frozen=True, slots=True)
class ModelCard:
    name: str
    """What clients put in `model`."""
    pool: str
    """Names this model's queues."""
    folder: Path
    fingerprint: str
    """Equal for two copies of a model in which token ids and positions mean the same."""
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tokenizer_config: dict[str, Any]
    """With special_tokens_map.json and the chat templates' files merged in. `chat_template` is a
    source, a dict from name to source, or tokenizer_config.json's list of named sources."""
    tokenizer: Tokenizer
    vocab_size: int
    context_length: int
    eos_token_ids: frozenset[int]
    exact_fingerprint: str = ""
    """Of the whole config and tokenizer as they are written. Release 1 knows no other."""
    pooler: Pooler | None = None
    """For a model that embeds or reranks, and so generates nothing."""

    @property
    def task(self) -> Task:
        return self.pooler.task if self.pooler else "generate"

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of a multimodal config, or else the whole.

        It has transformers' values for its type, vocabulary, context and tying, stated or not.
        """
        return resolve_text_config(self.config)

    def with_context_at_most(self, limit: int | None) -> Self:
        return replace(self, context_length=min(self.context_length, limit or self.context_length))


def split_model(model: str) -> tuple[str, str]:
    """The served name and the source of a `--model` value: `[NAME=]SOURCE[@REVISION]`.

    The source keeps the revision, and the name has none.
    """
    if Path(model).is_dir():
        return model, model
    name, separator, source = model.partition("=")
    return (name, source) if separator else (model.partition("@")[0], model)


def pool_for(model: str) -> str:
    """The pool of a `--model` value. Every spelling of one folder gives the same."""
    name, source = split_model(model)
    if name == source and Path(source).is_dir():
        name = str(Path(source).resolve())
    return hashlib.sha256(name.encode()).hexdigest()[:8]


def pin_model(model: str) -> str:
    """A `--model` value for the same name and pool that holds a hub model to its present commit."""
    name, source = split_model(model)
    if Path(source).is_dir():
        return model
    repository, _ = _split_revision(source)
    return f"{name}={repository}@{locate(source, _METADATA_FILES).name}"


def open_model(model: str, *, weights: bool = False, max_model_len: int | None = None) -> ModelCard:
    """Reads a `--model` value's card, downloading what is missing: the weights only if asked.

    `max_model_len` shortens the model's context, or supplies it if the model states none.
    """
    name, source = split_model(model)
    folder = locate(source, _METADATA_FILES + (_WEIGHT_FILES if weights else []))
    if not (folder / "config.json").is_file():
        raise StartupError(f"model {source!r} has no config.json")
    if not (folder / "tokenizer.json").is_file():
        raise StartupError(
            f"model {source!r} has no tokenizer.json: make one from its own tokenizer and serve "
            "the folder, as docs/models.md shows under 'A model without tokenizer.json'"
        )
    config = _read_json(folder / "config.json")
    generation_config = _read_json(folder / "generation_config.json")
    tokenizer_config = _read_tokenizer_config(folder)
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    pooler = read_pooler(folder, config, tokenizer_config)
    if pooler:
        _check_has_modules(source, folder)
    limits = max_model_len, pooler.max_length if pooler else None
    max_model_len = min(filter(None, limits), default=None)
    vocab_size, context_length = _read_sizes(source, config, max_model_len)
    if weights:
        _fetch_other_shards(source, folder)
    definition = tokenizer.definition
    identity = config | {"pooler": pooler.essence} if pooler else config
    return ModelCard(
        name=name,
        pool=pool_for(model),
        folder=folder,
        fingerprint=fingerprint(identity, definition),
        config=config,
        generation_config=generation_config,
        tokenizer_config=tokenizer_config,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        context_length=context_length,
        eos_token_ids=_eos_token_ids(
            tokenizer, tokenizer_config, *nested_configs(config), generation_config
        ),
        exact_fingerprint=exact_fingerprint(identity, definition),
        pooler=pooler,
    ).with_context_at_most(max_model_len)


def fetch_weights(model: str) -> Path:
    """Downloads the weights of a `--model` value alone, and returns their folder."""
    _, source = split_model(model)
    folder = locate(source, _WEIGHT_FILES)
    _fetch_other_shards(source, folder)
    return folder


def locate(source: str, patterns: list[str]) -> Path:
    """The folder that holds the files of `SOURCE[@REVISION]` that match `patterns`."""
    if Path(source).is_dir():
        return Path(source)
    from tokenmill.hub import fetch_snapshot  # slow to import, and a folder does not need it

    return fetch_snapshot(*_split_revision(source), patterns, optional=_OPTIONAL_FILES)


def _split_revision(source: str) -> tuple[str, str | None]:
    """The repository and the revision of a source that is no folder."""
    repository, separator, revision = source.partition("@")
    if not separator:
        return source, None
    # The cache uses a revision as a path, and git allows none of these parts.
    if not repository or {"", ".", ".."} & set(revision.split("/")):
        raise StartupError(
            f"model {source!r} is not a folder, nor SOURCE@REVISION with a branch, tag or commit"
        )
    if Path(repository).is_dir():
        raise StartupError(f"model {source!r} names a revision, but {repository!r} is a folder")
    return repository, revision


def _fetch_other_shards(source: str, folder: Path) -> None:
    """An index may name its shards freely, as Qwen's does with layers-0.safetensors."""
    if Path(source).is_dir():
        return
    shards = _read_json(folder / _WEIGHT_INDEX).get("weight_map")
    names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
    if missing := [name for name in names if not (folder / name).is_file()]:
        locate(f"{_split_revision(source)[0]}@{folder.name}", missing)


def _check_has_modules(source: str, folder: Path) -> None:
    """A cache that transformers filled has no modules.json, without which vectors would differ."""
    if Path(source).is_dir() or (folder / "modules.json").is_file():
        return
    from tokenmill.hub import is_known_to_lack

    if not is_known_to_lack(_split_revision(source)[0], folder.name, "modules.json"):
        raise StartupError(
            f"the cache lacks the files that say how model {source!r} pools, and the hub is away: "
            f"start once with the hub, or if it has no modules.json, serve the folder {folder}"
        )


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def _read_tokenizer(path: Path) -> Tokenizer:
    try:
        return Tokenizer(path.read_text(encoding="utf-8"))
    except Exception as error:  # tokenizers raises the base class
        raise StartupError(f"{path} is not a valid tokenizer: {error}") from error


def _read_tokenizer_config(folder: Path) -> dict[str, Any]:
    merged = _read_json(folder / "special_tokens_map.json")
    merged |= _read_json(folder / "tokenizer_config.json")
    if template := _read_chat_template(folder, merged.get("chat_template")):
        merged["chat_template"] = template
    # Older files spell a special token as an object around its text.
    return {
        key: value["content"] if key.endswith("_token") and isinstance(value, dict) else value
        for key, value in merged.items()
    }


def _read_chat_template(folder: Path, inline: Any) -> Any:
    """Jinja files come first, then a multimodal processor's file, then the tokenizer's config."""
    older = _read_json(folder / "chat_template.json").get("chat_template") or inline
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").is_file():
        files = {"default": default} | files
    if not files:
        return older
    named = {"default": older} if isinstance(older, str) else {}
    named |= {name: _read_text(path) for name, path in files.items()}
    return named["default"] if named.keys() == {"default"} else named


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not valid UTF-8: {error}") from error


def _read_sizes(source: str, config: dict[str, Any], max_model_len: int | None) -> tuple[int, int]:
    """Of the vocabulary and of the context."""
    text_config = resolve_text_config(config)
    try:
        vocab_size, context_length = vocab_size_of(text_config), context_length_of(text_config)
    except (TypeError, ValueError) as error:
        raise StartupError(f"the config.json of model {source!r} is not valid: {error}") from error
    if vocab_size is None:
        raise StartupError(f"model {source!r} is no language model: its config has no vocab_size")
    if not (context_length or max_model_len):
        logger.warning(
            "model %s states no context length, so %d tokens are assumed: give --max-model-len",
            source,
            _FALLBACK_CONTEXT_LENGTH,
        )
    return vocab_size, context_length or max_model_len or _FALLBACK_CONTEXT_LENGTH


def _eos_token_ids(
    tokenizer: Tokenizer, tokenizer_config: dict[str, Any], *configs: dict[str, Any]
) -> frozenset[int]:
    found = [tokenizer.token_id(tokenizer_config.get("eos_token") or "")]
    for config in configs:
        stated = config.get("eos_token_id")
        found += stated if isinstance(stated, list) else [stated]
    return frozenset(token_id for token_id in found if token_id is not None)
