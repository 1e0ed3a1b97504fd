"""Llama, and the many models that use its `model_type`, such as SmolLM2."""

from tokenmill_worker.model.families.base import Biases, Family


class Llama(Family):
    def biases(self) -> Biases:
        attention = bool(self.config.get("attention_bias"))
        return Biases(qkv=attention, output=attention, mlp=bool(self.config.get("mlp_bias")))
