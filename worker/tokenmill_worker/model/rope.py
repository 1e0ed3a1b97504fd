"""Rotary position frequencies, with the scalings that stretch a model's context."""

import math
from typing import Any

import torch

KINDS = ("default", "linear", "llama3", "yarn")


def rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings as transformers 5 spells them, from either spelling."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    defaults = {
        "rope_type": stated.get("type", "default"),
        "rope_theta": config.get("rope_theta") or 10_000.0,
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    return defaults | {key: value for key, value in stated.items() if value is not None}


def rope_frequencies(config: dict[str, Any], head_dim: int) -> tuple[torch.Tensor, float]:
    """Radians per position, [head_dim / 2], and the magnitude of the cosines and sines."""
    rope = rope_parameters(config)
    # float32, as in training: at a late position the rounding of a frequency shows.
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
    frequencies = 1.0 / rope["rope_theta"] ** exponents
    match rope["rope_type"]:
        case "linear":
            return frequencies / rope["factor"], 1.0
        case "llama3":
            return _blend(frequencies, rope["factor"], _llama3_kept(frequencies, rope)), 1.0
        case "yarn":
            original = rope["original_max_position_embeddings"]
            factor = rope.get("factor") or config["max_position_embeddings"] / original
            blended = _blend(frequencies, factor, _yarn_kept(head_dim, rope))
            return blended, _yarn_magnitude(factor, rope)
    return frequencies, 1.0


def _blend(frequencies: torch.Tensor, factor: float, kept: torch.Tensor) -> torch.Tensor:
    """Slows each frequency by `factor`, except for the share of it that is `kept`."""
    return frequencies / factor * (1 - kept) + frequencies * kept


def _llama3_kept(frequencies: torch.Tensor, rope: dict[str, Any]) -> torch.Tensor:
    turns: torch.Tensor = rope["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    low, high = float(rope["low_freq_factor"]), float(rope["high_freq_factor"])
    return ((turns - low) / max(high - low, 1e-6)).clamp(0, 1)


def _yarn_kept(head_dim: int, rope: dict[str, Any]) -> torch.Tensor:
    def index_with(turns: float) -> float:
        period = rope["original_max_position_embeddings"] / (turns * 2 * math.pi)
        return head_dim * math.log(period) / (2 * math.log(rope["rope_theta"]))

    low, high = index_with(rope.get("beta_fast") or 32), index_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return 1 - ((torch.arange(head_dim // 2) - low) / (high - low or 0.001)).clamp(0, 1)


def _yarn_magnitude(factor: float, rope: dict[str, Any]) -> float:
    def magnitude(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"])
    return magnitude(1)
