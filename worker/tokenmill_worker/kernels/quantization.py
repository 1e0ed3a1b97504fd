"""The int8 weight format: each run of `GROUP` inputs of an output shares one scale."""

import torch
from torch.nn.functional import pad

GROUP = 32


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 values [outputs, groups, GROUP], padded with zeros, and scales [outputs, groups]."""
    groups = pad(weight.float(), (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    # A scale is stored in 16 bits. Rounding it first lets the values make up for that.
    scales = (groups.abs().amax(-1) / 127).bfloat16()
    divisors = scales.float().clamp_min(torch.finfo(torch.float32).tiny)
    return groups.div_(divisors[..., None]).round_().clamp_(-127, 127).to(torch.int8), scales


def round_to_int8(weight: torch.Tensor) -> torch.Tensor:
    """The float32 weights that the quantised ones stand for."""
    values, scales = quantize(weight)
    return (values * scales.float()[..., None]).flatten(1)[:, : weight.shape[1]]
