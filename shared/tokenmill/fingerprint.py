"""Tells whether two copies of a model agree on what token ids and positions mean."""

import hashlib
import json
from typing import Any

# A key that is not listed counts: a needless mismatch idles a worker, but a false match gives
# wrong replies.
_IGNORED_CONFIG_KEYS = frozenset(
    {
        # Where the file came from, and notes for other programs.
        "_attn_implementation_autoset",
        "_commit_hash",
        "_name_or_path",
        "name_or_path",
        "task_specific_params",
        "transformers.js_config",
        "transformers_version",
        "unsloth_fixed",
        "unsloth_version",
        # Read only in training.
        "attention_dropout",
        "attn_pdrop",
        "embd_pdrop",
        "gradient_checkpointing",
        "hidden_dropout",
        "initializer_range",
        "resid_pdrop",
        "router_aux_loss_coef",
        # What a forward pass returns beside the logits.
        "output_attentions",
        "output_hidden_states",
        "use_cache",
    }
)
# `Tokenizer` turns padding and truncation off, and the version is that of the file's format.
_IGNORED_TOKENIZER_KEYS = frozenset({"padding", "truncation", "version"})
# Older releases of tokenizers leave these out, and newer ones write them.
_BPE_DEFAULTS = {"byte_fallback": False, "fuse_unk": False, "ignore_merges": False}


def fingerprint(config: dict[str, Any], tokenizer_definition: str) -> str:
    """16 hex digits from the parts of config.json and tokenizer.json that bear on the output.

    Stored jobs carry it, so a change to this formula strands them.
    """
    parts = [_essential_config(config), _essential_tokenizer(json.loads(tokenizer_definition))]
    return _digest(json.dumps(parts, sort_keys=True))


def exact_fingerprint(config: dict[str, Any], tokenizer_definition: str) -> str:
    """The fingerprint of release 1: every key of the config, and the tokenizer's very text."""
    return _digest(json.dumps(config, sort_keys=True) + tokenizer_definition)


def _essential_config(config: dict[str, Any]) -> dict[str, Any]:
    essential = {
        key: _essential_config(value) if _is_nested_config(key, value) else _plain_numbers(value)
        for key, value in config.items()
        if key not in _IGNORED_CONFIG_KEYS
    }
    if "torch_dtype" in essential and "dtype" not in essential:  # transformers renamed it
        essential["dtype"] = essential.pop("torch_dtype")
    return essential


def _is_nested_config(key: str, value: Any) -> bool:
    return key.endswith("_config") and isinstance(value, dict)


def _plain_numbers(value: Any) -> Any:
    """10000.0 and 10000 are one number, which JSON writers spell as they like."""
    if isinstance(value, dict):
        return {key: _plain_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain_numbers(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _essential_tokenizer(tokenizer: dict[str, Any]) -> dict[str, Any]:
    essential = {key: tokenizer[key] for key in tokenizer.keys() - _IGNORED_TOKENIZER_KEYS}
    if "merges" in (model := tokenizer["model"]):
        # A merge is written as "a b" or, since tokenizers 0.20, as ["a", "b"].
        merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
        essential["model"] = _BPE_DEFAULTS | model | {"merges": merges}
    return essential


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
