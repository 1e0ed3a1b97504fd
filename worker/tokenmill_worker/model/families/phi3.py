"""Phi-3 and Phi-4: fused tensors, a RoPE that may turn only part of a head, and LongRoPE."""

from typing import Any

from tokenmill_worker.model import rope
from tokenmill_worker.model.families.base import Family, LayerTensors


class Phi3(Family):
    defaults = Family.defaults | {
        "vocab_size": 32_064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }
    tensors = LayerTensors(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",))
    has_partial_rope = True

    def sliding_layers(self) -> list[bool]:
        return [True] * self.num_layers

    def ropes(self) -> list[dict[str, Any] | None]:
        parameters = rope.rope_parameters(self.config)
        if parameters["rope_type"] in ("su", "yarn"):  # what the first checkpoints called it
            parameters["rope_type"] = "longrope"
        return [parameters] * self.num_layers
