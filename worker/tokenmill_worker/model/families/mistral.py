"""Mistral: a Llama with a sliding window."""

from tokenmill_worker.model.families.base import Family


class Mistral(Family):
    defaults = Family.defaults | {
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    }

    def sliding_layers(self) -> list[bool]:
        return self.stated_sliding_layers() or [True] * self.num_layers
