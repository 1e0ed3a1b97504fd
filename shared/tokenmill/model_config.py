"""Reads a config.json as transformers would, without importing it."""

from typing import Any

from tokenmill.model_types import ModelType, model_type_of

CONTEXT_FIELDS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
    "max_target_positions",
    "context_length",
    "max_context_length",
    "model_max_length",
    "n_ctx",
)
"""The first of these that a config has is its context length."""
_VOCABULARY_FIELDS = ("vocab_size", "padded_vocab_size")
_TEXT_KEYS = (
    "thinker_config",
    "text_config",
    "llm_config",
    "language_config",
    "language_model_config",
    "lm_config",
    "decoder",
    "decoder_config",
)
_TIED = "tie_word_embeddings"
_ORIGINAL = "original_max_position_embeddings"


def nested_configs(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config and those inside it, as they are written, down to the text model's."""
    for key in _TEXT_KEYS:
        if isinstance(inner := config.get(key), dict) and inner:
            return [config, *nested_configs(inner)]
    return [config]


def resolve_text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The text model's fields, with defaults for its type, vocabulary, context and tying."""
    *outers, text = nested_configs(config)
    outer = outers[-1] if outers else config  # older multimodal configs are flat
    wrapper = model_type_of(outer)
    if wrapper and wrapper.text_type:
        return _unwrap(outer, text, wrapper)
    # A model with code of its own may state these beside its text config.
    beside = {key: outer[key] for key in (*_VOCABULARY_FIELDS, *CONTEXT_FIELDS) if key in outer}
    return _with_defaults(beside | text)


def _unwrap(outer: dict[str, Any], text: dict[str, Any], wrapper: ModelType) -> dict[str, Any]:
    stated_type = text.get("model_type") if text is not outer else None
    text_type = (stated_type if wrapper.takes_any_text_type else None) or wrapper.text_type
    resolved = _with_defaults(text | {"model_type": text_type})
    if _TIED in wrapper.defaults:
        is_tied = outer.get(_TIED, wrapper.defaults[_TIED])
        resolved[_TIED] = bool(is_tied or (wrapper.inherits_tying and resolved.get(_TIED)))
    return resolved


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    known = model_type_of(config)
    defaults = known.defaults if known else {}
    if any(config.get(field) for field in CONTEXT_FIELDS):  # perhaps not as its type spells it
        defaults = {key: value for key, value in defaults.items() if key not in CONTEXT_FIELDS}
    return defaults | config


def vocab_size_of(text_config: dict[str, Any]) -> int | None:
    return _first_size(text_config, _VOCABULARY_FIELDS)


def context_length_of(text_config: dict[str, Any]) -> int | None:
    """None if the config states none. Raises ValueError if what it states is no length."""
    length = _first_size(text_config, CONTEXT_FIELDS)
    rope = _rope_of(text_config)
    original = text_config.get(_ORIGINAL) or rope.get(_ORIGINAL) or length
    if rope_type_of(text_config) == "yarn" and rope.get("factor") and original:
        return max(length or 0, int(float(original) * float(rope["factor"])))
    return length


def rope_type_of(text_config: dict[str, Any]) -> str | None:
    rope = _rope_of(text_config)
    rope_type: str | None = rope.get("rope_type", rope.get("type"))
    return rope_type


def _rope_of(text_config: dict[str, Any]) -> dict[str, Any]:
    rope = text_config.get("rope_parameters") or text_config.get("rope_scaling") or {}
    if not isinstance(rope, dict):
        raise ValueError(f"its RoPE parameters are {rope!r}, not an object")
    return rope


def _first_size(config: dict[str, Any], fields: tuple[str, ...]) -> int | None:
    for field in fields:
        size = config.get(field)
        if size in (None, 0, -1):  # each is a way to say that there is no limit
            continue
        if not isinstance(size, int | float) or not 1 <= size < 2**63:
            raise ValueError(f"{field} is {size!r}, not a positive number")
        return int(size)
    return None
