"""SmolLM3: a Llama in which some layers have no RoPE."""

from typing import Any

from tokenmill_worker.model.families.llama import Llama


class SmolLM3(Llama):
    defaults = Llama.defaults | {
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2_000_000.0,
        "no_rope_layer_interval": 4,
        "sliding_window": None,
        "tie_word_embeddings": True,
    }

    def ropes(self) -> list[dict[str, Any] | None]:
        layers = zip(super().ropes(), self._layers_with_rope(), strict=True)
        return [parameters if has_rope else None for parameters, has_rope in layers]

    def sliding_layers(self) -> list[bool]:
        slides = bool(self.config.get("use_sliding_window"))
        unstated = [slides and not has_rope for has_rope in self._layers_with_rope()]
        return self.stated_sliding_layers() or unstated

    def _layers_with_rope(self) -> list[bool]:
        marks = self.config.get("no_rope_layers")  # despite the name, 1 is a layer with RoPE
        if marks is None:
            interval = self.size("no_rope_layer_interval")
            return [(layer + 1) % interval != 0 for layer in range(self.num_layers)]
        if len(marks) < self.num_layers:
            raise ValueError(
                f"no_rope_layers has {len(marks)} entries for {self.num_layers} layers"
            )
        return [bool(mark) for mark in marks[: self.num_layers]]
