"""Reads a config.json of the Llama, Mistral, Qwen2 or Qwen3 family."""

from dataclasses import dataclass
from typing import Any

from tokenmill.errors import StartupError
from tokenmill_worker.kernels.interface import Geometry
from tokenmill_worker.model import rope

# What transformers assumes for a field that a family's config leaves out.
_QWEN_DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 32}
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
}


@dataclass(frozen=True, slots=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    geometry: Geometry
    windows: tuple[int | None, ...]
    """Each layer's sliding window, or None where it sees everything."""
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool


def why_not_native(config: dict[str, Any]) -> str | None:
    """What keeps the decoder from running this model, if anything does."""
    if config.get("quantization_config"):
        return "it is already quantised"
    if (family := config.get("model_type")) not in _FAMILY_DEFAULTS:
        return f"its model_type is {family!r}"
    if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
        return f"its activation is {activation!r}"
    parameters = rope.rope_parameters(config)
    if parameters["rope_type"] not in rope.KINDS:
        return f"its RoPE type is {parameters['rope_type']!r}"
    if parameters["partial_rotary_factor"] != 1:
        return "its RoPE turns only part of each head"
    if any(isinstance(value, dict) for value in parameters.values()):
        return "its RoPE differs between layers"
    if others := set(config.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {min(others)!r}"
    return None


def read_architecture(config: dict[str, Any]) -> Architecture:
    try:
        return _read_architecture(_FAMILY_DEFAULTS[config["model_type"]] | config)
    except KeyError as error:
        raise StartupError(f"the model's config.json has no {error}") from error
    except (TypeError, ValueError) as error:
        raise StartupError(f"the model's config.json is not valid: {error}") from error


def _read_architecture(config: dict[str, Any]) -> Architecture:
    family = config["model_type"]
    attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
    return Architecture(
        vocab_size=_size(config, "vocab_size"),
        hidden_size=_size(config, "hidden_size"),
        intermediate_size=_size(config, "intermediate_size"),
        geometry=_read_geometry(config),
        windows=_read_windows(config),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        qk_norm=family == "qwen3",
        tied_embeddings=bool(config.get("tie_word_embeddings")),
    )


def _read_geometry(config: dict[str, Any]) -> Geometry:
    heads = _size(config, "num_attention_heads")
    kv_heads = _size(config, "num_key_value_heads", default=heads)
    head_dim = _size(config, "head_dim", default=config["hidden_size"] // heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    if head_dim % 2:
        raise ValueError(f"RoPE needs an even head size, not {head_dim}")
    frequencies, magnitude = rope.rope_frequencies(config, head_dim)
    epsilon = float(config.get("rms_norm_eps", 1e-6))
    return Geometry(heads, kv_heads, head_dim, epsilon, tuple(frequencies.tolist()), magnitude)


def _read_windows(config: dict[str, Any]) -> tuple[int | None, ...]:
    family, layers = config["model_type"], _size(config, "num_hidden_layers")
    slides = family == "mistral" or (family != "llama" and config.get("use_sliding_window"))
    if not slides or config["sliding_window"] is None:
        return (None,) * layers
    window = _size(config, "sliding_window")
    if kinds := config.get("layer_types"):
        if len(kinds) != layers:
            raise ValueError(f"layer_types has {len(kinds)} entries for {layers} layers")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = 0 if family == "mistral" else config["max_window_layers"]
    return tuple(window if layer >= first else None for layer in range(layers))


def _size(config: dict[str, Any], field: str, default: int | None = None) -> int:
    if default is not None and config.get(field) is None:
        return default
    size = config[field]
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"{field} is {size!r}, not a positive integer")
    return size
