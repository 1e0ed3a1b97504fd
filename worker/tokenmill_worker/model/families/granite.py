"""Dense Granite: a Llama with four multipliers."""

from typing import Any

from tokenmill_worker.model.families.base import Biases, LayerTensors, Scales
from tokenmill_worker.model.families.llama import Llama


class Granite(Llama):
    """Granite multiplies each update to the residual. We divide the residual by as much instead.

    Only norms read the residual, and they give the same if their epsilon is divided by the square.
    """

    defaults = Llama.defaults | {
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
    }
    needs_bfloat16 = True  # the division makes the residual about four times as large

    def scales(self) -> Scales:
        return Scales(
            embedding=self.factor("embedding_multiplier") / self.factor("residual_multiplier"),
            logits=1 / self.factor("logits_scaling"),
            attention=self.factor("attention_multiplier"),
        )

    def norm_epsilon(self) -> float:
        return super().norm_epsilon() / self.factor("residual_multiplier") ** 2


class GraniteHybrid(Granite):
    """Granite 4, where it has neither experts nor Mamba layers."""

    defaults = Granite.defaults | {"num_local_experts": 8, "shared_intermediate_size": 1024}
    tensors = LayerTensors(gate_up=("shared_mlp.input_linear",), down="shared_mlp.output_linear")
    intermediate_size_field = "shared_intermediate_size"
    layer_types = ("attention", "full_attention")

    def objection(self) -> str | None:
        if self.config["num_local_experts"]:
            return "it is a mixture of experts"
        if not self.config.get("layer_types"):
            return "it names no layer_types, and by default they are Mamba layers"
        return super().objection()

    def biases(self) -> Biases:
        return super().biases()._replace(mlp=False)

    def ropes(self) -> list[dict[str, Any] | None]:
        has_rope = self.config.get("position_embedding_type") == "rope"
        return [parameters if has_rope else None for parameters in super().ropes()]
