"""Qwen2, which has biases on its queries, keys and values, and Qwen3, which has norms instead."""

from tokenmill_worker.model.families.base import Biases, Family


class Qwen2(Family):
    defaults = Family.defaults | {
        "vocab_size": 151_936,
        "intermediate_size": 22_016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32_768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def biases(self) -> Biases:
        return Biases(qkv=True)

    def sliding_layers(self) -> list[bool]:
        if not self.config.get("use_sliding_window"):
            return super().sliding_layers()
        first = self.config["max_window_layers"]
        return self.stated_sliding_layers() or [layer >= first for layer in range(self.num_layers)]


class Qwen3(Qwen2):
    defaults = Qwen2.defaults | {"head_dim": 128}
    has_qk_norms = True

    def biases(self) -> Biases:
        attention = bool(self.config.get("attention_bias"))
        return Biases(qkv=attention, output=attention)
