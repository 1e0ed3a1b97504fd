"""Float32 linear layers on a CPU by oneDNN, which torch ships.

torch itself gives them to MKL, which packs the weights at every call, and leaves AVX-512 unused on
AMD's processors.
"""

from typing import Literal

import torch
from torch import Tensor, nn

ROW_MULTIPLE = 16
"""oneDNN takes milliseconds to compile each new shape, so there must be few."""
_LEAST_OUTPUTS = 16


def has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available()


class PackedLinear:
    """One or more layers that read the same input, with weights in the kernel's own order."""

    def __init__(self, *layers: nn.Linear, activation: Literal["none", "gelu"] = "none") -> None:
        weight = torch.cat([layer.weight.detach() for layer in layers])
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        self._bias = torch.cat([layer.bias.detach() for layer in layers])
        self._activation = activation

    def __call__(self, rows: Tensor) -> Tensor:
        return _multiply(rows, self._weight, self._bias, self._activation)


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        count = len(rows)
        if extra := -count % ROW_MULTIPLE:
            rows = nn.functional.pad(rows, (0, 0, 0, extra))
        output = _multiply(rows, self.weight, self.bias, "none")
        return output[:count].view(*input.shape[:-1], self.out_features)


def use_onednn(network: nn.Module) -> None:
    """For any network. Its weights stay as they are, since its own code may read them."""
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        for module in network.modules():
            if type(module) is nn.Linear and module.out_features >= _LEAST_OUTPUTS:
                module.__class__ = _Linear


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    exact = "none"  # in place of the approximation with tanh
    output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, activation, [], exact)
    return output
