"""Checks the forward kernels on two random layers as wide as the model's own.

Triton compiles a kernel for each width, so these are the very binaries that will serve, and none
is left to compile later. Each runs with twins for all the others, which pins a fault on it.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.kernels.interface import Kernels
from tokenmill_worker.kernels.reference.forward import TorchKernels
from tokenmill_worker.model.architecture import Architecture
from tokenmill_worker.model.runner import Runner
from tokenmill_worker.model.synthetic import made_up_batch, random_decoder
from tokenmill_worker.selfcheck.comparison import Comparison, compare

if TYPE_CHECKING:
    from tokenmill_worker.kernels.gpu.forward import TritonKernels

logger = logging.getLogger(__name__)

KERNELS = ("attention", "norm", "rope", "silu")

# Of the worst row of logits, as a share of its length. Several times what rounding alone costs.
_TOLERANCES = {torch.bfloat16: 0.08, torch.float16: 0.02, torch.float32: 1e-3}
_VOCAB_SIZE = 256
_NUM_SEQUENCES = 3  # no graph has this size, so a replay is padded
_MIXED_TOKENS = 24  # likewise, and too few for the prefill


class Probe:
    def __init__(
        self, architecture: Architecture, device: torch.device, dtype: torch.dtype
    ) -> None:
        ropes = 0, len(architecture.geometry.ropes) - 1
        self._architecture = replace(
            architecture, vocab_size=_VOCAB_SIZE, windows=(None, 21), ropes=ropes
        )
        self._device = device
        self._dtype = dtype
        # On a card, long enough for many turns of attention's loop. The interpreter is slow.
        self._length = 1100 if device.type == "cuda" else 31
        self.is_chained: bool | None = None
        """Whether the launches that were compared were chained. At first the card decides."""

    def compare_triton(self) -> list[Comparison]:
        """Each kernel, and then a graph of those that passed, if they can be captured."""
        comparisons = self._compare_each()
        failures = [comparison for comparison in comparisons if not comparison.passed]
        if not failures or not self.is_chained:
            return comparisons
        # An older driver may run chained launches, and yet be unable to capture them.
        logger.warning(
            "%s failed the check (%s): trying again without chained launches",
            failures[0].kernel,
            failures[0].detail,
        )
        self.is_chained = False
        return self._compare_each()

    def compare_whole(
        self, name: str, make_kernels: Callable[[], Kernels[Any, Any, Any, Any]]
    ) -> Comparison:
        """For a set whose kernels cannot be mixed with twins."""
        return self._compare(name, lambda: self._run(make_kernels()))

    def _compare_each(self) -> list[Comparison]:
        comparisons = [self._compare(name, partial(self._run_alone, name)) for name in KERNELS]
        twins = [comparison.kernel for comparison in comparisons if not comparison.passed]
        if len(twins) < len(KERNELS) and (kernels := self._triton(twins)).can_be_captured:
            comparisons.append(self._compare("graphs", partial(self._run_graphs, kernels)))
        return comparisons

    def _compare(self, name: str, run: Callable[[], Tensor]) -> Comparison:
        def measure_error() -> float:
            return float(((run() - self._expected).norm(dim=1) / self._expected.norm(dim=1)).max())

        return compare(name, self._device, measure_error, _TOLERANCES[self._dtype])

    @cached_property
    def _expected(self) -> Tensor:
        return self._run(TorchKernels(self._architecture.geometry, self._device, self._dtype))

    def _triton(self, twins: Collection[str]) -> "TritonKernels":
        from tokenmill_worker.kernels.gpu.forward import TritonKernels  # Triton may be missing

        geometry = self._architecture.geometry
        kernels = TritonKernels(geometry, self._device, self._dtype, twins, self.is_chained)
        self.is_chained = kernels.is_chained
        return kernels

    def _run_alone(self, name: str) -> Tensor:
        return self._run(self._triton(set(KERNELS) - {name}))

    def _run(self, kernels: Kernels[Any, Any, Any, Any]) -> Tensor:
        decoder = random_decoder(self._architecture, kernels, self._device)
        caches = [kernels.new_cache(self._count_blocks(kernels.block_size)) for _ in decoder.layers]
        _poison(caches)
        return self._feed(kernels.bind(partial(decoder.logits, caches)), kernels.block_size)

    def _run_graphs(self, kernels: "TritonKernels") -> Tensor:
        decoder = random_decoder(self._architecture, kernels, self._device)
        runner = Runner(decoder, kernels, self._count_blocks(kernels.block_size))
        _poison(runner.caches)
        runner.capture(kernels, _NUM_SEQUENCES + 1, 2 * self._length, _MIXED_TOKENS)
        return self._feed(runner.forward, kernels.block_size)

    def _count_blocks(self, block_size: int) -> int:
        return _NUM_SEQUENCES * ((self._length + 2) // block_size + 1)

    def _feed(self, forward: Callable[[Batch], Tensor], block_size: int) -> Tensor:
        """A prefill, a mixed step and two decode steps, on blocks that are interleaved.

        With LongRoPE, the first sequence is long and the others are short.
        """
        blocks = np.arange(self._count_blocks(block_size), dtype=np.int32)
        tables, end = blocks.reshape(-1, _NUM_SEQUENCES).T, self._length
        steps = [
            [range(end), range(2)],
            [range(end, end + 1), range(2, 20), range(1)],
            [range(end + 1, end + 2), range(20, 21), range(1, 2)],
            [range(end + 2, end + 3), range(21, 22), range(2, 3)],
        ]
        batches = (
            replace(made_up_batch(runs, tables, _VOCAB_SIZE), is_short=np.arange(len(runs)) > 0)
            for runs in steps
        )
        return torch.cat([forward(batch).clone() for batch in batches])


def _poison(caches: Iterable[object]) -> None:
    """A block's last owner may have left anything in it."""
    for cache in caches:
        if isinstance(cache, Tensor):
            cache.fill_(torch.nan)
