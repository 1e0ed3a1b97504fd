"""Rotary position frequencies, with the scalings that stretch a model's context."""

import math
from typing import Any

import torch

from tokenmill_worker.kernels.interface import Rope

KINDS = ("default", "linear", "llama3", "longrope", "yarn")


def rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings as transformers 5 spells them, from either spelling."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    defaults = {
        "rope_type": stated.get("type", "default"),
        "rope_theta": config.get("rope_theta") or 10_000.0,
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1.0,
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    parameters = defaults | {key: value for key, value in stated.items() if value is not None}
    if original := config.get("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = original
    return parameters


def rope_frequencies(config: dict[str, Any], head_dim: int) -> tuple[torch.Tensor, float]:
    """Radians per position, [head_dim / 2], and the magnitude of the cosines and sines."""
    rope = read_rope(rope_parameters(config), config, head_dim)
    return torch.tensor(rope.frequencies), rope.magnitude


def read_rope(rope: dict[str, Any], config: dict[str, Any], head_dim: int) -> Rope:
    """`rope` is a layer's `rope_parameters`."""
    rotary_dim = int(head_dim * rope["partial_rotary_factor"])
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ValueError(f"RoPE cannot turn {rotary_dim} of a head's {head_dim} items")
    # float32, as in training: at a late position the rounding of a frequency shows.
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
    periods = rope["rope_theta"] ** exponents
    frequencies, magnitude = 1.0 / periods, 1.0
    match rope["rope_type"]:
        case "linear":
            frequencies = frequencies / rope["factor"]
        case "llama3":
            frequencies = _blend(frequencies, rope["factor"], _llama3_kept(frequencies, rope))
        case "yarn":
            factor = _stretch(rope, config)
            frequencies = _blend(frequencies, factor, _yarn_kept(rotary_dim, rope))
            magnitude = _yarn_magnitude(factor, rope)
        case "longrope":
            long, short = (_slowed(periods, rope, f"{kind}_factor") for kind in ("long", "short"))
            return Rope(long, _longrope_magnitude(_stretch(rope, config), rope), short)
    return Rope(tuple(frequencies.tolist()), magnitude)


def short_context(rope: dict[str, Any]) -> int:
    """The longest sequence that takes LongRoPE's short frequencies, or 0 for another RoPE.

    A longer one takes the long frequencies at all its positions, as in training and transformers.
    vLLM and llama.cpp choose once, by the context that they serve. That would give short sequences
    other logits than transformers', and other ones again on a worker with another context.
    """
    return int(rope["original_max_position_embeddings"]) if rope["rope_type"] == "longrope" else 0


def _stretch(rope: dict[str, Any], config: dict[str, Any]) -> float:
    original = rope["original_max_position_embeddings"]
    return float(rope.get("factor") or config["max_position_embeddings"] / original)


def _slowed(periods: torch.Tensor, rope: dict[str, Any], field: str) -> tuple[float, ...]:
    factors = torch.tensor(rope[field], dtype=torch.float32)
    if factors.shape != periods.shape or not (factors > 0).all():
        raise ValueError(f"{field} is not a list of {len(periods)} positive numbers")
    return tuple((1.0 / (factors * periods)).tolist())


def _longrope_magnitude(factor: float, rope: dict[str, Any]) -> float:
    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    return math.sqrt(1 + math.log(max(factor, 1), rope["original_max_position_embeddings"]))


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
