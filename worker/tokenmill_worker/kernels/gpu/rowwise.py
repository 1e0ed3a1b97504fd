"""The two kernels between matrix products: add with RMSNorm, and SiLU or GELU with multiply."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill_worker.kernels.gpu.chaining import await_inputs, chain_options
from tokenmill_worker.kernels.gpu.sources import KernelSource, describe
from tokenmill_worker.kernels.interface import Activation

_SILU_BLOCK = 1024  # one 16-byte load for each thread of four warps


def add_norm(
    update: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    is_chained: bool = False,
) -> tuple[Tensor, Tensor]:
    """The sum overwrites `residual`."""
    normed, total = update.new_empty(update.shape), update if residual is None else residual
    if len(update):
        options = _norm_options(update.shape[1], residual is not None) | chain_options(is_chained)
        add_and_norm_rows[(len(update),)](update, total, weight, normed, epsilon, **options)
    return normed, total


def silu_multiply(
    gate_up: Tensor, is_chained: bool = False, activation: Activation = "silu"
) -> Tensor:
    num_rows, width = len(gate_up), gate_up.shape[1] // 2
    gated = gate_up.new_empty((num_rows, width))
    if num_rows:
        options = _gate_options(width, activation) | chain_options(is_chained)
        gate_rows[num_rows, triton.cdiv(width, _SILU_BLOCK)](gate_up, gated, **options)
    return gated


def norm_sources(pointer: str, width: int, is_chained: bool = False) -> list[KernelSource]:
    types = dict.fromkeys(["update", "residual", "normed"], pointer)
    types |= {"weight": "*fp32", "epsilon": "fp32"}
    return [
        describe(add_and_norm_rows, types, _norm_options(width, adds) | chain_options(is_chained))
        for adds in (False, True)
    ]


def silu_sources(
    pointer: str, width: int, is_chained: bool = False, activation: Activation = "silu"
) -> list[KernelSource]:
    options = _gate_options(width, activation) | chain_options(is_chained)
    return [describe(gate_rows, {"gate_up": pointer, "gated": pointer}, options)]


def _gate_options(width: int, activation: Activation) -> dict[str, int]:
    return {"WIDTH": width, "BLOCK": _SILU_BLOCK, "GELU": activation == "gelu_tanh"}


def _norm_options(width: int, adds: bool) -> dict[str, int]:
    """A row stays in registers, eight items to a thread where it is short enough."""
    block = triton.next_power_of_2(width)
    num_warps = min(max(block // 256, 1), 16)
    return {"WIDTH": width, "BLOCK": block, "ADDS": adds, "num_warps": num_warps}


@triton.jit
def add_and_norm_rows(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ADDS: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    columns = tl.arange(0, BLOCK)
    live = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, live, other=0.0).to(tl.float32)
    await_inputs(CHAINED)
    total = tl.load(update + places, live, other=0.0).to(tl.float32)
    if ADDS:
        total += tl.load(residual + places, live, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + epsilon)
    if ADDS:
        tl.store(residual + places, total, live)
    tl.store(normed + places, total * scale * gain, live)


@triton.jit
def gate_rows(
    gate_up: tl.tensor,
    gated: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr = False,
    GELU: tl.constexpr = False,
) -> None:
    await_inputs(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < WIDTH
    gates = gate_up + row * 2 * WIDTH + columns
    gate = tl.load(gates, live, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, live, other=0.0).to(tl.float32)
    power = gate
    if GELU:  # (1 + tanh(x)) / 2 is 1 / (1 + exp(-2x)), and the constant is 2 sqrt(2 / pi)
        power = 1.5957691216057308 * gate * (1 + 0.044715 * gate * gate)
    tl.store(gated + row * WIDTH + columns, gate / (1 + tl.exp(-power)) * up, live)
