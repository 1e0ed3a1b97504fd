"""What a transformers config says about running its model in padded batches on a paged cache."""

import math
from typing import Any

from transformers import cache_utils

from tokenmill.errors import StartupError

# Not their subclasses, which hold more. A dummy layer reads another's cache, or has no attention.
_PAGED_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")


def count_cache_layers(config: Any) -> int:
    """Raises StartupError if any of them keeps more than keys and values."""
    layers = cache_utils.DynamicCache(config=config).layers
    if others := {type(layer).__name__ for layer in layers}.difference(_PAGED_LAYERS):
        raise StartupError(f"its {min(others)} keeps more than keys and values, so cannot be paged")
    return max(len(layers), int(config.num_hidden_layers))


def short_context(config: Any) -> int:
    """The longest sequence that takes LongRoPE's short frequencies, or 0 for another RoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = {
        int(each.get("original_max_position_embeddings", config.max_position_embeddings))
        for each in (rope, *rope.values())  # each type of layer may have its own
        if isinstance(each, dict) and each.get("rope_type") == "longrope"
    }
    if len(lengths) > 1:
        raise StartupError("its layers change their LongRoPE at different lengths")
    return min(lengths, default=0)


def longest_padded(config: Any) -> float:
    """Llama 4 scales queries by their place in the cache, padding included, past this length."""
    if getattr(config, "attn_temperature_tuning", False):
        return int(config.floor_scale) - 1
    return math.inf
