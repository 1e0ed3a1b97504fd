"""Finds a config's native family by its `model_type`."""

from collections.abc import Mapping
from typing import Any

from tokenmill.model_config import resolve_text_config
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

# Models that run text through their text model and change nothing on the way, and the families for
# which that holds. Not every one will do: LLaVA drops Granite's logit scale.
MULTIMODAL: Mapping[str, tuple[str, ...]] = {
    "gemma3": ("gemma3_text",),
    "idefics3": ("llama",),
    "llava": ("llama", "mistral", "qwen2"),
    "llava_next": ("llama", "mistral", "qwen2"),
    "mistral3": ("mistral",),
    "smolvlm": ("llama",),
}


def find_family(config: Mapping[str, Any]) -> Family | str:
    """The family of a whole config.json's text model, or else why it has none."""
    model_type: Any = config.get("model_type")
    if model_type in FAMILIES:
        return FAMILIES[model_type](config)
    if model_type not in MULTIMODAL:
        return f"its model_type is {model_type!r}"
    if not config.get("text_config"):
        return "it has no text_config"
    text = resolve_text_config(dict(config))
    if text["model_type"] not in MULTIMODAL[model_type]:
        return f"its text model is a {text['model_type']!r} inside a {model_type!r}"
    return FAMILIES[text["model_type"]](text)
