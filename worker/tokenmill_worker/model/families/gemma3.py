"""Gemma 3: four norms in a layer, a GELU gate, and another RoPE in the layers with a window."""

from typing import Any

from tokenmill_worker.model import rope
from tokenmill_worker.model.families.base import Biases, Family, LayerTensors, Scales


class Gemma3(Family):
    defaults = Family.defaults | {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "tie_word_embeddings": True,
    }
    tensors = LayerTensors(
        mlp_norm="pre_feedforward_layernorm",
        update_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    )
    activation_field = "hidden_activation"
    has_qk_norms = True
    norm_offset = 1.0
    needs_bfloat16 = True

    def objection(self) -> str | None:
        for field in ("attn_logit_softcapping", "final_logit_softcapping"):
            if self.config.get(field) is not None:
                return f"it has {field}"
        if self.config.get("use_bidirectional_attention"):
            return "its attention is bidirectional"
        return super().objection()

    def biases(self) -> Biases:
        attention = bool(self.config.get("attention_bias"))
        return Biases(qkv=attention, output=attention)

    def scales(self) -> Scales:
        return Scales(
            embedding=self.size("hidden_size") ** 0.5,
            attention=self.factor("query_pre_attn_scalar") ** -0.5,
        )

    def sliding_layers(self) -> list[bool]:
        if stated := self.stated_sliding_layers():
            return stated
        period = self.size("sliding_window_pattern")
        return [(layer + 1) % period != 0 for layer in range(self.num_layers)]

    def ropes(self) -> list[dict[str, Any] | None]:
        local = self._rope("sliding_attention", "rope_local_base_freq", {})
        full = self._rope("full_attention", "rope_theta", self.config.get("rope_scaling") or {})
        return [local if slides else full for slides in self.sliding_layers()]

    def _rope(self, kind: str, theta_field: str, scaling: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 writes settings for each type of layer. Before it they had own fields."""
        stated = (self.config.get("rope_parameters") or {}).get(kind) or {}
        settings = {"rope_theta": self.config[theta_field], "rope_scaling": stated | scaling}
        longest = {"max_position_embeddings": self.config["max_position_embeddings"]}
        return rope.rope_parameters(settings | longest)
