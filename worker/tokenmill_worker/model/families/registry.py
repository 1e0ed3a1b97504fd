"""Finds a config's native family by its `model_type`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenmill_worker.model.families.base import Family
from tokenmill_worker.model.families.gemma3 import Gemma3
from tokenmill_worker.model.families.granite import Granite, GraniteHybrid
from tokenmill_worker.model.families.llama import Llama
from tokenmill_worker.model.families.mistral import Mistral
from tokenmill_worker.model.families.phi3 import Phi3
from tokenmill_worker.model.families.qwen import Qwen2, Qwen3
from tokenmill_worker.model.families.smollm3 import SmolLM3

FAMILIES: Mapping[str, type[Family]] = {
    "gemma3_text": Gemma3,
    "granite": Granite,
    "granitemoehybrid": GraniteHybrid,
    "llama": Llama,
    "mistral": Mistral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "smollm3": SmolLM3,
}


class Multimodal(NamedTuple):
    """A model that runs text through its `text_config`'s model, and changes nothing on the way."""

    text_types: tuple[str, ...]
    """The first is the default. Not every family will do: LLaVA drops Granite's logit scale."""
    ties_embeddings: bool = False
    """By default."""


MULTIMODAL: Mapping[str, Multimodal] = {
    "gemma3": Multimodal(("gemma3_text",), ties_embeddings=True),
    "idefics3": Multimodal(("llama",)),
    "llava": Multimodal(("llama", "mistral", "qwen2")),
    "llava_next": Multimodal(("llama", "mistral", "qwen2")),
    "mistral3": Multimodal(("mistral",), ties_embeddings=True),
    "smolvlm": Multimodal(("llama",)),
}


def find_family(config: Mapping[str, Any]) -> Family | str:
    """The family of a whole config.json's text model, or else why it has none."""
    model_type: Any = config.get("model_type")
    if model_type in FAMILIES:
        return FAMILIES[model_type](config)
    if model_type not in MULTIMODAL:
        return f"its model_type is {model_type!r}"
    outer = MULTIMODAL[model_type]
    if not (text := config.get("text_config")):
        return "it has no text_config"
    text_type = text.get("model_type", outer.text_types[0])
    if text_type not in outer.text_types:
        return f"its text model is a {text_type!r} inside a {model_type!r}"
    if config.get("tie_word_embeddings", outer.ties_embeddings):
        text = text | {"tie_word_embeddings": True}
    return FAMILIES[text_type](text)
