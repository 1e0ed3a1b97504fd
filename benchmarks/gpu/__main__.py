"""Loads each model as a worker does, and prints its figures. No store takes part."""

import gc
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from benchmarks.gpu.meter import Meter
from benchmarks.gpu.records import stand_in_for_msgspec
from benchmarks.gpu.sampler import sampler_lines
from benchmarks.gpu.steps import STEPS, Runs, describe_step
from tokenmill_worker.loading.gpu import GpuLoader, Limits, compute_dtype
from tokenmill_worker.model.architecture import read_architecture
from tokenmill_worker.model.synthetic import LLAMA_8B, QWEN_600M, random_decoder

_LIMITS = Limits(max_batch=256, max_step_tokens=4096, context_length=131_072)


def model_lines(
    meter: Meter,
    config: dict[str, Any],
    limits: Limits = _LIMITS,
    steps: Mapping[str, Runs] = STEPS,
    length: int = 128,
) -> Iterator[str]:
    """`length` is that of the prompts and the replies in the runs through the whole engine."""
    from benchmarks.gpu.generation import Generation  # which imports the records

    architecture = read_architecture(config)
    loader = GpuLoader(architecture, meter.device, meter.dtype, limits)
    runner = loader.load(lambda kernels: random_decoder(architecture, kernels, meter.device))
    if loader.fallbacks:
        sys.exit(f"nothing is measured, since these failed their check: {loader.fallbacks}")
    for layer in range(len(runner.caches)):
        runner.caches[layer].normal_()
    for name, runs in steps.items():
        if sum(-(-run.stop // runner.block_size) for run in runs) > runner.num_blocks:
            yield f"  {name}: too long for this card's cache"
        else:
            yield f"  {name}: {describe_step(meter, runner, architecture, runs)}"
    generation, counts = Generation(meter, config, length), [1, min(64, limits.max_batch)]
    ours = generation.our_rates(runner, counts, limits.max_step_tokens)
    del runner
    gc.collect()
    plain = generation.transformers_rates(counts)
    for count, rate, theirs in zip(counts, ours, plain, strict=True):
        yield (
            f"  the engine, {count} at once: {rate:,.0f} tokens/s, "
            f"{rate / theirs:.1f} times transformers' {theirs:,.0f}"
        )


def _lines() -> Iterator[str]:
    device = torch.device("cuda")
    meter = Meter(device, compute_dtype(device))
    yield (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}: "
        f"{meter.bandwidth / 1e9:,.0f} GB/s, {meter.matrix_rate / 1e12:.0f} TFLOP/s"
    )
    for name, config in {"Llama 3.1 8B": LLAMA_8B, "Qwen3 0.6B": QWEN_600M}.items():
        yield name
        yield from model_lines(meter, config)
        gc.collect()
    yield from sampler_lines(meter)


if __name__ == "__main__":
    stand_in_for_msgspec()
    for line in _lines():
        print(line, flush=True)
