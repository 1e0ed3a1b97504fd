"""Has oneDNN, which torch ships, do a network's float32 linear layers on a CPU.

torch gives them to MKL, which leaves AVX-512 unused on AMD's processors.
"""

import torch
from torch import Tensor, nn

# oneDNN takes milliseconds to compile each new shape, so there must be few.
_ROW_MULTIPLE = 16
_LEAST_OUTPUTS = 16


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        count = len(rows)
        if extra := -count % _ROW_MULTIPLE:
            rows = nn.functional.pad(rows, (0, 0, 0, extra))
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows, self.weight, self.bias, "none", [], ""
        )
        return output[:count].view(*input.shape[:-1], self.out_features)


def use_onednn(network: nn.Module) -> None:
    """It does nothing where torch's own choice is as good. The weights stay as they are."""
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512":
        for module in network.modules():
            if type(module) is nn.Linear and module.out_features >= _LEAST_OUTPUTS:
                module.__class__ = _Linear
