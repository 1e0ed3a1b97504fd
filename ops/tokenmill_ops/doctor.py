"""What `tokenmill doctor` finds. Importing this imports torch."""

import asyncio
import os
import platform
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

import torch
from redis.exceptions import RedisError

from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill.errors import StartupError
from tokenmill.findings import Finding as Finding
from tokenmill_worker.engine.build import Device, choose_device
from tokenmill_worker.loading.gpu import compute_dtype
from tokenmill_worker.model.architecture import read_architecture
from tokenmill_worker.model.synthetic import LLAMA_8B, QWEN_600M
from tokenmill_worker.sampling.sampler import tuned_kernels
from tokenmill_worker.selfcheck.comparison import Comparison, summary
from tokenmill_worker.selfcheck.forward import Probe
from tokenmill_worker.selfcheck.sampling import compare_sampler


def examine(wanted: Literal["auto", "cpu", "cuda"], redis_url: str) -> Iterator[Finding]:
    device = choose_device(wanted)
    yield Finding("device", "ok", f"{_describe(device)}; torch {torch.__version__}")
    yield from asyncio.run(_examine_store(redis_url))
    for comparison in _compare_kernels(device):
        yield Finding(comparison.kernel, "ok" if comparison.passed else "FAILED", comparison.detail)


def compile_kernels(targets: Sequence[str]) -> Iterator[Finding]:
    try:
        from tokenmill_worker.kernels.gpu import compilation
    except ImportError as error:
        raise StartupError(
            f"--compile-for needs Triton ({error}): install tokenmill[gpu] from its source, "
            "with pip install '.[gpu]'"
        ) from error
    # Repeated flags reach here unsplit.
    targets = [target.strip() for each in targets for target in each.split(",")]
    compilation.check_targets(targets)
    for target in targets:
        for kernel, sources in compilation.all_sources(target).items():
            try:
                shared = max(compilation.compile_for(target, source) for source in sources)
            except Exception as error:  # each stage of the compiler has its own kinds
                yield Finding(f"{kernel} {target}", "FAILED", summary(error))
            else:
                detail = f"{len(sources)} variants, at most {shared} bytes of shared memory"
                yield Finding(f"{kernel} {target}", "ok", detail)


def _describe(device: Device) -> str:
    if device == "cpu":
        return f"CPU, {platform.machine()}, {os.cpu_count()} cores"
    card = torch.cuda.get_device_properties()
    return f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.1f} GiB"


async def _examine_store(url: str) -> list[Finding]:
    """A store that is away is only a warning: `tokenmill serve` brings its own."""
    async with Store(url) as store:
        try:
            await store.check_requirements()
            unsafe = await store.unsafe_settings()
        except (StoreUnavailable, RedisError) as error:
            return [Finding("store", "warning", f"cannot reach {store.public_url}: {error}")]
        except StartupError as error:
            return [Finding("store", "FAILED", str(error))]
    warnings = [Finding("store", "warning", f"{store.public_url} {each}") for each in unsafe]
    return warnings or [Finding("store", "ok", f"{store.public_url} has no unsafe setting")]


def _compare_kernels(name: Device) -> Iterator[Comparison]:
    device = torch.device(name)
    architecture = read_architecture(LLAMA_8B if name == "cuda" else QWEN_600M)
    if name == "cuda":
        yield from Probe(architecture, device, compute_dtype(device)).compare_triton()
    else:
        from tokenmill_worker.kernels.cpu.forward import CpuKernels  # imports Numba

        make_kernels = partial(
            CpuKernels, architecture.geometry, threads=None, int8=False, max_step_tokens=256
        )
        yield Probe(architecture, device, torch.float32).compare_whole("forward", make_kernels)
    yield compare_sampler(partial(tuned_kernels, name), architecture.vocab_size, device)
