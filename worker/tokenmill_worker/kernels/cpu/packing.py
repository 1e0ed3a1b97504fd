"""Rearranges a checkpoint's matrices into the panels that `tiles` describes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from tokenmill_worker.kernels.cpu.jit import inline, kernel
from tokenmill_worker.kernels.cpu.memory import Arena
from tokenmill_worker.kernels.cpu.processor import FORM
from tokenmill_worker.kernels.cpu.tiles import INT8_SPAN_BYTES, PANEL, SPAN, Storage
from tokenmill_worker.kernels.cpu.vectors import (
    LANES,
    absolute,
    largest,
    load_some,
    maximum,
    splat,
    total,
)
from tokenmill_worker.kernels.interface import Projection

# Where each of a panel's columns lies in a row: in order, or with its two vectors interleaved.
_IN_ORDER = np.arange(PANEL)
_PAIRED = _IN_ORDER % LANES * 2 + _IN_ORDER // LANES


@dataclass(frozen=True, slots=True)
class Panels:
    storage: Storage
    content: npt.NDArray[np.uint8]  # [panels, bytes]
    bias: npt.NDArray[np.float32]  # [panels, PANEL]
    inputs: int
    outputs: int


def pack(arena: Arena, projections: list[Projection], int8: bool) -> Panels:
    """Packs one matrix, or a gate and an up matrix with a vector of each in every panel."""
    outputs, inputs = projections[0].weight.shape
    storage = _choose_storage({projection.weight.dtype for projection in projections}, int8)
    share = PANEL // len(projections)
    count = math.ceil(outputs / share)
    content = arena.zeros((count, _panel_bytes(storage, inputs)), np.uint8)
    bias = arena.zeros((count, PANEL), np.float32)
    for index, projection in enumerate(projections):
        columns = _IN_ORDER[index * share : (index + 1) * share]
        _write_weights(projection.weight, storage, content, columns)
        if projection.bias is not None:
            bias[:, columns] = np.resize(projection.bias.float().numpy(), (count, share))
    return Panels(storage, content, bias, inputs, outputs)


def _choose_storage(dtypes: set[torch.dtype], int8: bool) -> Storage:
    if int8:
        return "int8"
    if dtypes == {torch.bfloat16}:
        return "bfloat16"
    return "float16" if dtypes == {torch.float16} and FORM.has_float16 else "float32"


def _panel_bytes(storage: Storage, inputs: int) -> int:
    if storage == "int8":
        return math.ceil(inputs / SPAN) * INT8_SPAN_BYTES
    return inputs * PANEL * (4 if storage == "float32" else 2)


def _write_weights(weight: torch.Tensor, storage: Storage, content: Any, columns: Any) -> None:
    """Deals the outputs to the given columns of one panel after another."""
    share = len(columns)
    if storage in ("bfloat16", "float16"):
        places = _PAIRED[columns] if storage == "bfloat16" else columns
        _transpose(weight.view(torch.int16).numpy(), content.view(np.int16), places)
        return
    # A panel at a time, so that no float32 copy of a whole matrix is ever made.
    for index, panel in enumerate(content):
        floats = _as_float32(weight[index * share : (index + 1) * share])
        if storage == "int8":
            _quantize(floats, panel.view(np.int8), panel.view(np.uint16), columns)
        else:
            _transpose(floats, panel.view(np.float32)[None], columns)


def _as_float32(weight: torch.Tensor) -> npt.NDArray[np.float32]:
    """In numpy, since torch's threads are slow to meet on a busy machine."""
    if weight.dtype != torch.bfloat16:
        return weight.numpy().astype(np.float32)
    bits = weight.view(torch.uint16).numpy()
    widened: npt.NDArray[np.uint32] = np.left_shift(bits, 16, dtype=np.uint32)
    return widened.view(np.float32)


@kernel
def _transpose(weight: Any, content: Any, places: Any) -> None:
    """Goes span by span, so that the rows being filled stay in the L1 cache."""
    outputs, inputs = weight.shape
    for panel in range(len(content)):
        first = panel * len(places)
        for start in range(0, inputs, SPAN):
            for member in range(min(len(places), outputs - first)):
                source = weight[first + member, start : start + SPAN]
                target = content[panel, start * PANEL + places[member] :]
                if len(source) == SPAN:  # a constant count unrolls, which is twice as fast
                    for at in range(SPAN):
                        target[at * PANEL] = source[at]
                else:
                    for at in range(len(source)):
                        target[at * PANEL] = source[at]


@kernel
def _quantize(weight: Any, values: Any, scales: Any, columns: Any) -> None:
    """`quantization.quantize` for one panel, which `values` and `scales` both view."""
    inputs = weight.shape[1]
    for output in range(len(weight)):
        source, column = weight[output], columns[output]
        for start in range(0, inputs, SPAN):
            count, base = min(inputs - start, SPAN), start // SPAN * INT8_SPAN_BYTES
            bits = _scale_bits(source, start, count)
            scales[(base + SPAN * PANEL) // 2 + _PAIRED[column]] = bits
            scale = np.uint32(bits << 16).view(np.float32)
            if not 0 < scale < math.inf:
                continue
            for at in range(count):
                value = min(max(np.rint(source[start + at] / scale), -127), 127)
                values[base + (at & -2) * PANEL + 2 * column + (at & 1)] = value


@inline
def _scale_bits(source: Any, start: int, count: int) -> np.int64:
    """A span's scale, rounded to the nearest even bfloat16. A NaN weight makes it NaN."""
    peaks, poison = splat(0.0), splat(0.0)
    for at in range(0, count, LANES):
        value = load_some(source, start + at, count - at, 0.0)
        peaks = maximum(peaks, absolute(value))
        poison += value * splat(0.0)
    bits = np.int64(np.float32(largest(peaks) / np.float32(127) + total(poison)).view(np.uint32))
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
