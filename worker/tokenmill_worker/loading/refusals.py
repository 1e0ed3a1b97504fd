"""Refuses, from config.json alone, what the built-in engine cannot run. It needs no torch."""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenmill.catalog import ModelCard
from tokenmill.errors import StartupError
from tokenmill.model_config import nested_configs
from tokenmill.model_types import Kind, model_type_of, read_table

_READABLE_QUANTIZATIONS = ("fp8", "mxfp4")
_PAGED_LAYERS = frozenset(
    {"attention", "full_attention", "sliding_attention", "chunked_attention", "mlp", "moe"}
)
_RECURRENT_WORDS = ("linear", "mamba", "conv", "hybrid", "recurrent")
_SPARSE_WORDS = ("indexed", "sparse", "compressed")
_SCORING_HEADS = ("Classification", "ForQuestionAnswering", "ForMultipleChoice", "RewardModel")
_REASONS: dict[Kind, str] = {
    "encoder": "it is an encoder, and its head is neither an embedder's nor a reranker's",
    "encoder-decoder": "it is an encoder-decoder, and only causal models are supported",
    "recurrent": "it has state-space or other recurrent layers, whose state cannot be paged",
    "sparse": "its sparse attention keeps an index beside keys and values, which cannot be paged",
    "other": "transformers has no model of its type that continues a text from a KV cache",
}


def refusal(name: str, reason: str) -> StartupError:
    return StartupError(
        f"the built-in engine cannot run model {name!r}: {reason.rstrip('.')}. "
        "Attach an engine that can with --engine (see docs/engines.md)"
    )


def check_runnable(card: ModelCard, *, trust_remote_code: bool) -> None:
    """What passes may still fail the check that follows loading."""
    reason = (
        _why_not_loadable(card.config, trust_remote_code)
        or (None if card.pooler else _why_not_causal(card, trust_remote_code))
        or _why_not_readable(card.config)
    )
    if reason:
        raise refusal(card.name, reason)


def check_quantizable(card: ModelCard, quantize: str | None) -> None:
    if quantize and not card.pooler:  # `serve` gives the flag to the workers of all its models
        from tokenmill_worker.model.architecture import why_not_native  # this one imports torch

        if reason := why_not_native(card.config):
            message = f"--quantize {quantize} cannot be applied to {card.name!r}: {reason}"
            raise StartupError(message)


def check_has_weights(name: str, folder: Path) -> None:
    if not any(folder.glob("model.safetensors*")):
        raise refusal(name, "it has neither model.safetensors nor model.safetensors.index.json")


def kind_of_layers(layer_types: Iterable[Any]) -> Kind:
    """A type of layer that has none of the known words is left to the check after loading."""
    others = " ".join(set(map(str, layer_types)) - _PAGED_LAYERS)
    if any(word in others for word in _RECURRENT_WORDS):
        return "recurrent"
    return "sparse" if any(word in others for word in _SPARSE_WORDS) else "causal"


def quantization_of(config: dict[str, Any]) -> str | None:
    """The method by which a checkpoint's weights were quantised, if they were."""
    for each in nested_configs(config):
        if stated := each.get("quantization_config"):
            method = stated.get("quant_method") if isinstance(stated, dict) else None
            return str(method or "an unnamed method").lower()
    return None


def _why_not_loadable(config: dict[str, Any], trust_remote_code: bool) -> str | None:
    if model_type_of(config):
        return None
    if "auto_map" in config and trust_remote_code:
        return None
    # Another release may know more types than the table does.
    if (installed := version("transformers")) != read_table().transformers_version:
        return None
    if "auto_map" in config:
        return "it brings its own code, which runs only with --trust-remote-code"
    return f"transformers {installed} does not know its model_type, {config.get('model_type')!r}"


def _why_not_causal(card: ModelCard, trust_remote_code: bool) -> str | None:
    names = [str(name) for name in card.config.get("architectures") or ()]
    if names and all(name.endswith(_SCORING_HEADS) for name in names):
        return f"it is a {names[0]}, which scores a text but, unlike a reranker, not with one label"
    text = card.text_config
    if text.get("use_bidirectional_attention") in (True, "all") or text.get("is_causal") is False:
        return "its attention looks both ways, and so is not causal"
    has_own_code = trust_remote_code and "auto_map" in card.config
    return _REASONS.get(_kind(card.config, text, has_own_code))


def _kind(config: dict[str, Any], text: dict[str, Any], has_own_code: bool) -> Kind:
    """What the config states, or else what is usual for its type."""
    outer, inner = (
        known.kind if (known := model_type_of(each)) else "causal" for each in (config, text)
    )
    if has_own_code:  # which may make a decoder of any type, but keeps the type's layers
        outer = "causal"
    if config.get("is_encoder_decoder", outer == "encoder-decoder"):
        return "encoder-decoder"
    if outer == "encoder" and not (text.get("is_decoder") or text.get("causal")):
        return "encoder"
    if outer == "other":
        return "other"
    if layer_types := text.get("layer_types") or text.get("layers_block_type"):
        return kind_of_layers(layer_types)
    return inner if inner in ("recurrent", "sparse") else "causal"


def _why_not_readable(config: dict[str, Any]) -> str | None:
    method = quantization_of(config)
    if method is None or method in _READABLE_QUANTIZATIONS:
        return None
    return f"its weights are quantised with {method}, and only 16-bit, FP8 and MXFP4 ones are read"
