"""Turns a model card into a model that is ready to run."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from tokenmill.catalog import ModelCard
from tokenmill.errors import StartupError
from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.kernels.interface import Geometry, Kernels
from tokenmill_worker.kernels.reference.forward import TorchKernels
from tokenmill_worker.loading import capacity
from tokenmill_worker.loading.gpu import GpuLoader, Limits, compute_dtype
from tokenmill_worker.loading.refusals import check_quantizable
from tokenmill_worker.model.architecture import Architecture, read_architecture, why_not_native
from tokenmill_worker.model.checkpoint import Checkpoint
from tokenmill_worker.model.interface import Model
from tokenmill_worker.model.weights import WeightReader

# Each holds a tensor of the checkpoint, and more would only wait for memory or the disk.
_MOST_PACKING_THREADS = 8


@dataclass(frozen=True, slots=True)
class NativeModel:
    num_blocks: int
    block_size: int
    run: Callable[[Batch], torch.Tensor]
    fallbacks: Sequence[str] = ()
    """What failed its check on the device, and is not in use."""
    short_context: int = 0
    """With LongRoPE, the longest sequence that `Batch.is_short` should mark."""

    def forward(self, batch: Batch) -> torch.Tensor:
        return self.run(batch)


def load_model(
    card: ModelCard,
    *,
    device: Literal["cpu", "cuda"] = "cpu",
    kernels: Literal["auto", "torch"] = "auto",
    threads: int | None = None,
    quantize: Literal["int8"] | None = None,
    kv_cache_tokens: int | None = None,
    max_batch: int = 32,
    max_step_tokens: int = 256,
    gpu_memory_utilization: float = 0.9,
    trust_remote_code: bool = False,
) -> Model:
    """Loads the weights and makes the KV cache, or raises StartupError with the reason."""
    reason = why_not_native(card.config)
    _check_request(card, device, quantize)
    if reason is None and device == "cuda":
        reason = _why_not_on_this_gpu(read_architecture(card.config))
    if threads is not None:
        torch.set_num_threads(threads)
    if reason is not None:
        # This imports transformers.
        from tokenmill_worker.loading.through_transformers import load_delegated

        return load_delegated(
            card,
            device=device,
            kv_cache_tokens=kv_cache_tokens,
            trust_remote_code=trust_remote_code,
            reason=reason,
            gpu_memory_utilization=gpu_memory_utilization,
            max_batch=max_batch,
            max_step_tokens=max_step_tokens,
        )

    architecture = read_architecture(card.config)
    checkpoint = Checkpoint(card.folder)
    limits = Limits(
        max_batch, max_step_tokens, card.context_length, gpu_memory_utilization, kv_cache_tokens
    )
    try:
        if device == "cuda":
            return _load_on_gpu(checkpoint, architecture, kernels, limits)
        chosen = _choose_cpu_kernels(
            architecture.geometry, kernels, threads, quantize == "int8", max_step_tokens
        )
        return _load_on_cpu(checkpoint, architecture, chosen, limits)
    except (MemoryError, torch.OutOfMemoryError) as error:
        cause = str(error).partition("\n")[0]
        raise StartupError(f"model {card.name!r} and its KV cache do not fit: {cause}") from error


def _load_on_cpu(
    checkpoint: Checkpoint,
    architecture: Architecture,
    kernels: Kernels[Any, Any, Any, Any],
    limits: Limits,
) -> NativeModel:
    is_threaded = isinstance(kernels, TorchKernels)  # torch has threads of its own
    count = 1 if is_threaded else min(torch.get_num_threads(), _MOST_PACKING_THREADS)
    with ThreadPoolExecutor(count, thread_name_prefix="packing") as packers:
        decoder = WeightReader(checkpoint, architecture, kernels).read_decoder(packers.map)
    tokens = limits.cache_tokens or capacity.cpu_cache_tokens(
        kernels.cache_bytes_per_token * len(decoder.layers), limits.context_length, limits.max_batch
    )
    num_blocks = -(-tokens // kernels.block_size)
    caches = [kernels.new_cache(num_blocks) for _ in decoder.layers]
    forward = kernels.bind(partial(decoder.logits, caches))
    return NativeModel(num_blocks, kernels.block_size, forward, (), architecture.short_context)


def _load_on_gpu(
    checkpoint: Checkpoint,
    architecture: Architecture,
    kernels: Literal["auto", "torch"],
    limits: Limits,
) -> NativeModel:
    device = torch.device("cuda")
    loader = GpuLoader(architecture, device, compute_dtype(device), limits)
    runner = loader.load(
        lambda chosen: WeightReader(checkpoint, architecture, chosen).read_decoder(), kernels
    )
    sizes = runner.num_blocks, runner.block_size
    return NativeModel(*sizes, runner.forward, loader.fallbacks, architecture.short_context)


def _why_not_on_this_gpu(architecture: Architecture) -> str | None:
    if architecture.needs_bfloat16 and compute_dtype(torch.device("cuda")) is torch.float16:
        return "it may overflow float16, which the kernels use on cards before Ampere"
    return None


def _check_request(card: ModelCard, device: str, quantize: str | None) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device cuda was given, but torch finds no CUDA device")
    if quantize and device != "cpu":
        raise StartupError(f"--quantize {quantize} is for CPUs only")
    check_quantizable(card, quantize)


def _choose_cpu_kernels(
    geometry: Geometry, kernels: str, threads: int | None, int8: bool, step_tokens: int
) -> Kernels[Any, Any, Any, Any]:
    if kernels == "torch":
        return TorchKernels(geometry, torch.device("cpu"), torch.float32, int8=int8)
    from tokenmill_worker.kernels.cpu.forward import CpuKernels  # imports Numba

    return CpuKernels(geometry, threads=threads, int8=int8, max_step_tokens=step_tokens)
