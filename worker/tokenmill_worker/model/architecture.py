"""Reads the config.json of a native family into what the decoder and its kernels need."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tokenmill.errors import StartupError
from tokenmill_worker.kernels.interface import Geometry, Rope
from tokenmill_worker.model import rope
from tokenmill_worker.model.families.base import Family, LayerTensors
from tokenmill_worker.model.families.registry import find_family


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
    ropes: tuple[int, ...] = ()
    """Each layer's index into `geometry.ropes`. By default all take the first."""
    rotary_dim: int | None = None
    """The leading items of a checkpoint's head that RoPE turns, if not all."""
    short_context: int = 0
    """With LongRoPE, the longest sequence that takes the short frequencies."""
    tensors: LayerTensors = field(default_factory=LayerTensors)
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    needs_bfloat16: bool = False

    def rope_of(self, layer: int) -> int:
        return self.ropes[layer] if self.ropes else 0


def why_not_native(config: dict[str, Any]) -> str | None:
    """What keeps the decoder from running this model, if anything does."""
    with _naming_the_fault():
        parts = config, config.get("text_config") or {}
        if any(part.get("quantization_config") for part in parts):
            return "it is already quantised"
        family = find_family(config)
        return family if isinstance(family, str) else family.objection()


def read_architecture(config: dict[str, Any]) -> Architecture:
    """`config` is the whole config.json, of a multimodal checkpoint too."""
    with _naming_the_fault():
        if isinstance(family := find_family(config), str):
            raise StartupError(f"the model is of no native family: {family}")
        return _read_architecture(family)


@contextmanager
def _naming_the_fault() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise StartupError(f"the model's config.json has no {error}") from error
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise StartupError(f"the model's config.json is not valid: {error}") from error


def _read_architecture(family: Family) -> Architecture:
    config, biases, scales = family.config, family.biases(), family.scales()
    hidden_size = family.size("hidden_size")
    head_dim = family.size("head_dim", hidden_size // family.size("num_attention_heads"))
    if head_dim % 2:
        raise ValueError(f"RoPE needs an even head size, not {head_dim}")
    parameters = family.ropes()
    by_layer = [rope.read_rope(each, config, head_dim) if each else Rope() for each in parameters]
    ropes = list(dict.fromkeys(by_layer))
    rotary_dim = 2 * max(len(each.frequencies) for each in ropes)
    return Architecture(
        vocab_size=family.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=family.size(family.intermediate_size_field),
        geometry=_read_geometry(family, head_dim, ropes),
        windows=_read_windows(family),
        qkv_bias=biases.qkv,
        output_bias=biases.output,
        mlp_bias=biases.mlp,
        qk_norm=family.has_qk_norms,
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        ropes=tuple(map(ropes.index, by_layer)) if len(ropes) > 1 else (),
        rotary_dim=rotary_dim if 0 < rotary_dim < head_dim else None,
        short_context=max(rope.short_context(each) if each else 0 for each in parameters),
        tensors=family.tensors,
        norm_offset=family.norm_offset,
        embedding_scale=scales.embedding,
        logit_scale=scales.logits,
        needs_bfloat16=family.needs_bfloat16,
    )


def _read_geometry(family: Family, head_dim: int, ropes: list[Rope]) -> Geometry:
    heads = family.size("num_attention_heads")
    kv_heads = family.size("num_key_value_heads", default=heads)
    if heads % kv_heads:
        raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads")
    scale = family.scales().attention
    return Geometry(
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        norm_epsilon=family.norm_epsilon(),
        rope_frequencies=ropes[0].frequencies,
        rope_magnitude=ropes[0].magnitude,
        rope_short_frequencies=ropes[0].short_frequencies,
        other_ropes=tuple(ropes[1:]),
        attention_gain=1.0 if scale is None else scale * math.sqrt(head_dim),
        activation=family.activation,
    )


def _read_windows(family: Family) -> tuple[int | None, ...]:
    has_window = family.config.get("sliding_window") is not None
    return tuple(
        family.size("sliding_window") if slides and has_window else None
        for slides in family.sliding_layers()
    )
