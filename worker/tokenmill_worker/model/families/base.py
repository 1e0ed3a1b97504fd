"""What a family can say about itself. Whatever it leaves unsaid is as in a plain Llama."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tokenmill_worker.kernels.interface import Activation
from tokenmill_worker.model import rope

_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, slots=True)
class LayerTensors:
    """The names of a layer's tensors. One name in place of several is those, fused row by row."""

    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    mlp_norm: str = "post_attention_layernorm"
    update_norms: tuple[str, str] | None = None
    """For the results of attention and of the MLP, before they join the residual."""


class Biases(NamedTuple):
    qkv: bool = False
    output: bool = False
    mlp: bool = False


class Scales(NamedTuple):
    embedding: float = 1.0
    logits: float = 1.0
    attention: float | None = None
    """Of the scores, in place of 1 / sqrt(head_dim)."""


class Family:
    """Reads one model's config. A missing field raises KeyError, and a bad one ValueError."""

    defaults: ClassVar[dict[str, Any]] = {}
    """What transformers assumes for a field that the config leaves out, where Llama differs."""
    tensors = LayerTensors()
    activation_field = "hidden_act"
    intermediate_size_field = "intermediate_size"
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    has_qk_norms = False
    has_partial_rope = False
    norm_offset = 0.0
    """Added to every norm's weight."""
    needs_bfloat16 = False
    """Whether its activations may be too large for float16."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = {
            "vocab_size": 32_000,
            "hidden_size": 4096,
            "intermediate_size": 11_008,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "hidden_act": "silu",
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-6,
            **self.defaults,
            **config,
        }

    def objection(self) -> str | None:
        """What keeps the decoder from running this model, if anything does."""
        if (activation := self.config[self.activation_field]) not in _ACTIVATIONS:
            return f"its activation is {activation!r}"
        if others := set(self.config.get("layer_types") or ()) - set(self.layer_types):
            return f"it has layers of type {min(others)!r}"
        for parameters in filter(None, self.ropes()):
            if parameters["rope_type"] not in rope.KINDS:
                return f"its RoPE type is {parameters['rope_type']!r}"
            if parameters["partial_rotary_factor"] != 1 and not self.has_partial_rope:
                return "its RoPE turns only part of each head"
            if any(isinstance(value, dict) for value in parameters.values()):
                return "its RoPE differs between layers"
        return None

    def biases(self) -> Biases:
        return Biases()

    def scales(self) -> Scales:
        return Scales()

    def norm_epsilon(self) -> float:
        return float(self.config["rms_norm_eps"])

    def sliding_layers(self) -> list[bool]:
        """Which layers have the `sliding_window`."""
        return [False] * self.num_layers

    def ropes(self) -> list[dict[str, Any] | None]:
        """Each layer's `rope.rope_parameters`, or None where it has no RoPE."""
        return [rope.rope_parameters(self.config)] * self.num_layers

    @property
    def activation(self) -> Activation:
        return _ACTIVATIONS[self.config[self.activation_field]]

    @property
    def num_layers(self) -> int:
        return self.size("num_hidden_layers")

    def size(self, field: str, default: int | None = None) -> int:
        if default is not None and self.config.get(field) is None:
            return default
        size = self.config[field]
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{field} is {size!r}, not a positive integer")
        return size

    def factor(self, field: str) -> float:
        factor = self.config[field]
        if not isinstance(factor, int | float) or not 0 < factor < math.inf:
            raise ValueError(f"{field} is {factor!r}, not a positive number")
        return float(factor)

    def stated_sliding_layers(self) -> list[bool] | None:
        """From `layer_types`, if the config has that."""
        if not (kinds := self.config.get("layer_types")):
            return None
        if len(kinds) != self.num_layers:
            raise ValueError(f"layer_types has {len(kinds)} entries for {self.num_layers} layers")
        return [kind == "sliding_attention" for kind in kinds]
