"""Rearranges a checkpoint's matrices into the panels that `tiles` describes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.nn.functional import pad

from tokenmill_worker.kernels.cpu.memory import Arena
from tokenmill_worker.kernels.cpu.processor import FORM
from tokenmill_worker.kernels.cpu.tiles import PANEL, Storage
from tokenmill_worker.kernels.cpu.vectors import LANES
from tokenmill_worker.kernels.interface import Projection
from tokenmill_worker.kernels.quantization import quantize

# Weights packed at a time. Small temporaries stay in the cache, and leave no holes in the heap.
_CHUNK_WEIGHTS = 2**18


@dataclass(frozen=True, slots=True)
class Panels:
    storage: Storage
    content: npt.NDArray[np.uint8]  # [panels, bytes]
    bias: npt.NDArray[np.float32]  # [panels * PANEL]
    inputs: int
    outputs: int


def pack(arena: Arena, projections: list[Projection], int8: bool) -> Panels:
    """Packs one matrix, or a gate and an up matrix with a vector of each in every panel."""
    outputs, inputs = projections[0].weight.shape
    storage = _choose_storage({projection.weight.dtype for projection in projections}, int8)
    share = PANEL // len(projections)
    count, stride = -(-outputs // share), max(_CHUNK_WEIGHTS // (PANEL * inputs), 1)

    def encode(first: int) -> npt.NDArray[Any]:
        parts = [part.weight[first * share : (first + stride) * share] for part in projections]
        return _encode(_deal(parts, share), storage)

    content = arena.zeros((count, encode(count - 1).shape[1]), np.uint8)
    for first in range(0, count, stride):
        content[first : first + stride] = encode(first)
    biases = [torch.zeros(outputs) if part.bias is None else part.bias for part in projections]
    bias = arena.zeros((count * PANEL,), np.float32)
    bias[:] = _deal([part.float()[:, None] for part in biases], share).flatten().numpy()
    return Panels(storage, content, bias, inputs, outputs)


def _choose_storage(dtypes: set[torch.dtype], int8: bool) -> Storage:
    if int8:
        return "int8"
    if dtypes == {torch.bfloat16}:
        return "bfloat16"
    return "float16" if dtypes == {torch.float16} and FORM.has_float16 else "float32"


def _deal(parts: list[torch.Tensor], share: int) -> torch.Tensor:
    """[panels, PANEL, inputs], with `share` outputs of each part in a panel, padded with zeros."""
    padded = [pad(part, (0, 0, 0, -len(part) % share)) for part in parts]
    return torch.cat([part.unflatten(0, (-1, share)) for part in padded], dim=1)


def _encode(weights: torch.Tensor, storage: Storage) -> npt.NDArray[np.uint8]:
    """[panels, PANEL, inputs] to [panels, bytes]."""
    if storage == "int8":
        values, scales = (
            part.unflatten(0, (-1, PANEL)) for part in quantize(weights.flatten(0, 1))
        )
        pairs = values.view(torch.int16).permute(0, 2, 3, 1).flatten(2)
        rows = torch.cat([pairs, _bfloat16_rows(scales).view(torch.int16)], dim=2)
    elif storage == "bfloat16":
        rows = _bfloat16_rows(weights)
    else:
        rows = weights.transpose(1, 2).to(getattr(torch, storage))
    return rows.contiguous().flatten(1).view(torch.uint8).numpy()


def _bfloat16_rows(weights: torch.Tensor) -> torch.Tensor:
    """[panels, PANEL, rows] to [panels, rows, PANEL], with the two vectors' lanes in pairs."""
    low, high = weights.transpose(1, 2).split(LANES, dim=2)
    return torch.stack([low, high], dim=3).flatten(2)
