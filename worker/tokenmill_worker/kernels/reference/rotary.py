"""The cosines and sines of a step's tokens, which the Triton kernels take from torch too."""

import torch
from torch import Tensor

from tokenmill_worker.kernels.interface import Rope


class RopeTable:
    """A `Rope` on a device. A pair that it leaves alone turns by no angle, at a magnitude of 1."""

    def __init__(self, rope: Rope, head_dim: int, device: torch.device) -> None:
        def for_every_pair(values: tuple[float, ...], rest: float) -> Tensor:
            return torch.tensor([*values, *[rest] * (head_dim // 2 - len(values))], device=device)

        self.frequencies = for_every_pair(rope.frequencies, 0.0)
        self._short_frequencies = for_every_pair(rope.short_frequencies or rope.frequencies, 0.0)
        self._magnitudes = for_every_pair((rope.magnitude,) * len(rope.frequencies), 1.0)

    def turns(self, positions: Tensor, is_short: Tensor | None) -> tuple[Tensor, Tensor]:
        """Both arguments are [tokens], and both results are float32 [tokens, head_dim / 2]."""
        frequencies = self.frequencies
        if is_short is not None:
            frequencies = torch.where(is_short[:, None], self._short_frequencies, frequencies)
        angles = positions[:, None] * frequencies
        return angles.cos() * self._magnitudes, angles.sin() * self._magnitudes
