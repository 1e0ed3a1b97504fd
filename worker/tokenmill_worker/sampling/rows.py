"""Copies rows of logits, through NumPy where they are on the CPU.

There, torch would share each copy among a team of threads. Every thread that calls it gets a team
of its own, which then spins on the cores that the forward pass needs.
"""

from collections.abc import Sequence

import numpy as np
import torch


def copy_rows(logits: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    if logits.is_cpu and logits.dtype is torch.float32:
        return torch.from_numpy(logits.numpy().take(rows, axis=0))
    return logits[list(rows)]


def write_finite_rows(logits: torch.Tensor, rows: Sequence[int], values: torch.Tensor) -> None:
    """Writes `values[i]` over the finite logits of `rows[i]`, so a ban or a NaN stays."""
    if logits.is_cpu and logits.dtype is torch.float32:
        targets = logits.numpy()
        for row, source in zip(rows, values.detach().numpy(), strict=True):
            np.copyto(targets[row], source, where=np.isfinite(targets[row]))
    else:
        before = logits[list(rows)]
        logits[list(rows)] = torch.where(before.isfinite(), values, before)
