"""Brings a model up on a GPU: checks the kernels, loads, sizes the KV cache and captures graphs."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tokenmill_worker.kernels.interface import Projection
from tokenmill_worker.kernels.reference.forward import TorchKernels
from tokenmill_worker.loading import capacity
from tokenmill_worker.model.architecture import Architecture
from tokenmill_worker.model.decoder import Decoder
from tokenmill_worker.model.runner import Runner
from tokenmill_worker.model.synthetic import made_up_batch
from tokenmill_worker.selfcheck.comparison import failed, report_fallbacks
from tokenmill_worker.selfcheck.forward import KERNELS, Probe

logger = logging.getLogger(__name__)

Weights: TypeAlias = Decoder[Projection, Tensor]


@dataclass(frozen=True, slots=True)
class Limits:
    max_batch: int
    max_step_tokens: int
    context_length: int
    utilization: float = 0.9
    cache_tokens: int | None = None
    """If given, it overrides `utilization`."""

    @property
    def share(self) -> float:
        """Of the card, that the worker may fill."""
        return 1.0 if self.cache_tokens else self.utilization


def compute_dtype(device: torch.device) -> torch.dtype:
    """Cards before Ampere have no bfloat16."""
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


class GpuLoader:
    def __init__(
        self, architecture: Architecture, device: torch.device, dtype: torch.dtype, limits: Limits
    ) -> None:
        self.fallbacks: list[str] = []
        """The kernels that gave way to their twins, and "graphs" if those failed."""
        self._architecture = architecture
        self._device = device
        self._dtype = dtype
        self._limits = limits
        self._kernels = TorchKernels(architecture.geometry, device, dtype)
        self._capture: Callable[[Runner], None] | None = None

    def load(
        self, read: Callable[[TorchKernels], Weights], kernels: Literal["auto", "torch"] = "auto"
    ) -> Runner:
        weight_bytes = capacity.count_weights(self._architecture) * self._dtype.itemsize
        capacity.check_weights_fit(weight_bytes, self._limits.share)
        if kernels == "auto":
            self._choose_kernels()
        decoder = read(self._kernels)
        for_sampler = capacity.sampler_bytes(self._limits.max_batch, self._architecture.vocab_size)
        tokens = capacity.cuda_cache_tokens(
            self._kernels.cache_bytes_per_token * len(decoder.layers),
            self._profile(decoder) + for_sampler,
            self._limits.share,
            self._limits.cache_tokens,
        )
        return self._start(decoder, tokens)

    def _choose_kernels(self) -> None:
        probe = Probe(self._architecture, self._device, self._dtype)
        self.fallbacks = report_fallbacks(probe.compare_triton())
        if set(KERNELS) <= set(self.fallbacks):
            return
        from tokenmill_worker.kernels.gpu.forward import TritonKernels  # Triton may be missing

        geometry, limits = self._architecture.geometry, self._limits
        self._kernels = kernels = TritonKernels(
            geometry, self._device, self._dtype, self.fallbacks, probe.is_chained
        )
        if not kernels.can_be_captured:
            logger.warning("serving without CUDA graphs, which cannot capture that twin")
        elif "graphs" not in self.fallbacks:
            sizes = limits.max_batch, limits.context_length, limits.max_step_tokens
            self._capture = lambda runner: runner.capture(kernels, *sizes)

    def _start(self, decoder: Weights, cache_tokens: int) -> Runner:
        runner = Runner(decoder, self._kernels, -(-cache_tokens // self._kernels.block_size))
        if self._capture:
            try:
                self._capture(runner)
            except Exception as error:
                self.fallbacks += report_fallbacks([failed("graphs", self._device, error)])
                self._capture = None
        return runner

    def _profile(self, decoder: Weights) -> int:
        """The bytes that the graphs and the largest step take, as torch reserves them.

        What outlasts the trial, such as cuBLAS's workspace, counts as in use from then on.
        """
        tokens = self._limits.max_step_tokens
        runner = self._start(decoder, tokens)
        tables = np.arange(runner.num_blocks, dtype=np.int32)[None]
        batch = made_up_batch([range(tokens)], tables, self._architecture.vocab_size)
        most_rows = capacity.most_logit_rows(self._limits.max_batch, tokens)
        runner.forward(replace(batch, logit_rows=batch.logit_rows[-most_rows:]))
        cache_bytes = sum(cache.nbytes for cache in runner.caches)
        during = torch.cuda.memory_reserved()
        del runner
        gc.collect()
        torch.cuda.empty_cache()
        return max(during - torch.cuda.memory_reserved() - cache_bytes, 0)
