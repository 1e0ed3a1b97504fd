"""Reads a checkpoint with FP8 weights as if they were plain ones.

transformers can do that too, but only with accelerate installed, and only if the blocks of scales
divide a matrix evenly, which they do not in DeepSeek's attention.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from tokenmill.catalog import ModelCard
from tokenmill.errors import StartupError
from tokenmill.model_config import nested_configs

_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_UNUSED_SUFFIXES = ("activation_scale", "input_scale")  # activations are not quantised here


@dataclass(frozen=True, slots=True)
class _ScaledWeight:
    """Like a safetensors slice, it is read when it is indexed, so few are in memory at once."""

    values: Any
    scales: Any
    block: list[int] | None

    def __getitem__(self, index: Any) -> torch.Tensor:
        values, scales = self.values[...].float(), self.scales[...]
        # A scale in one byte is a power of two, stored as its biased exponent.
        scales = (scales.float() - 127).exp2() if scales.dtype is torch.uint8 else scales.float()
        if self.block and scales.ndim == values.ndim:
            for axis, size in zip((-2, -1), self.block, strict=True):
                scales = scales.repeat_interleave(size, axis).narrow(axis, 0, values.shape[axis])
        # Without blocks, there is one scale for the whole, for each expert or for each row.
        scales = scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
        weights: torch.Tensor = values.mul_(scales)[index]
        return weights


def read_fp8_weights(card: ModelCard) -> dict[str, Any]:
    """A state dict whose tensors are not yet read."""
    shards = [safe_open(card.folder / name, framework="pt") for name in _shard_names(card.folder)]
    stored = {name: shard.get_slice(name) for shard in shards for name in shard.offset_keys()}
    stated = (each.get("quantization_config") for each in nested_configs(card.config))
    block = next(filter(None, stated)).get("weight_block_size")
    weights = {name: each for name, each in stored.items() if not name.endswith(_UNUSED_SUFFIXES)}
    for name, values in stored.items():
        if not values.get_dtype().startswith("F8_") or name.endswith(_SCALE_SUFFIXES):
            continue
        scales = next((name + end for end in _SCALE_SUFFIXES if name + end in stored), None)
        if scales is None:
            raise StartupError(f"its FP8 tensor {name} has no {name}{_SCALE_SUFFIXES[0]}")
        weights[name] = _ScaledWeight(values, weights.pop(scales), block)
    return weights


def _shard_names(folder: Path) -> set[str]:
    if (folder / "model.safetensors").is_file():
        return {"model.safetensors"}
    index = json.loads((folder / "model.safetensors.index.json").read_bytes())
    return set(index["weight_map"].values())
