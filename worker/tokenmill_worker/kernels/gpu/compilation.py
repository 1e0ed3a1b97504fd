"""Compiles the kernels for a card that need not be here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tokenmill.errors import StartupError
from tokenmill_worker.kernels.gpu import rowwise
from tokenmill_worker.kernels.gpu.attention import Attention
from tokenmill_worker.kernels.gpu.chaining import LEAST_CAPABILITY
from tokenmill_worker.kernels.gpu.rotary import Rotary
from tokenmill_worker.kernels.gpu.sampling.backend import kernel_sources
from tokenmill_worker.kernels.gpu.sources import KernelSource
from tokenmill_worker.kernels.interface import Geometry
from tokenmill_worker.kernels.reference.forward import TorchKernels

SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}
"""The shared memory that one program may have. The compiler leaves this check to the launch."""


@dataclass(frozen=True, slots=True)
class _Shape:
    pointer: str
    geometry: Geometry
    hidden_size: int
    intermediate_size: int


# Llama 3.1 8B, SmolLM2 360M and Gemma 3 4B: both types, the usual head sizes, an odd group of
# heads, and both activations.
_SHAPES = (
    _Shape("*bf16", Geometry(32, 8, 128, 1e-5, (), 1.0), 4096, 14336),
    _Shape("*fp16", Geometry(15, 5, 64, 1e-5, (), 1.0), 960, 2560),
    _Shape("*bf16", Geometry(8, 4, 256, 1e-6, (), 1.0, activation="gelu_tanh"), 2560, 10240),
)


def check_targets(targets: Sequence[str]) -> None:
    if unknown := [target for target in targets if target not in SHARED_KIB]:
        raise StartupError(f"unknown target {unknown[0]!r}: choose from {', '.join(SHARED_KIB)}")
    if triton.knobs.runtime.interpret:
        raise StartupError("nothing can be compiled while TRITON_INTERPRET is set")


def all_sources(target: str = "sm_80") -> Mapping[str, list[KernelSource]]:
    """The kernels as a worker launches them on such a card."""
    is_chained = _capability(target) >= LEAST_CAPABILITY
    sources: dict[str, list[KernelSource]] = {"attention": [], "norm": [], "rope": [], "silu": []}
    for shape in _SHAPES:
        attention = Attention(shape.geometry, TorchKernels.block_size, 1, is_chained)
        sources["attention"] += attention.sources(shape.pointer)
        sources["norm"] += rowwise.norm_sources(shape.pointer, shape.hidden_size, is_chained)
        sources["rope"] += Rotary(shape.geometry, is_chained).sources(shape.pointer)
        sources["silu"] += rowwise.silu_sources(
            shape.pointer, shape.intermediate_size, is_chained, shape.geometry.activation
        )
    return sources | {"sampler": kernel_sources()}


def compile_source(target: str, source: KernelSource) -> Any:
    """Triton's `CompiledKernel`, which holds the code of every stage."""
    return triton.compile(
        ASTSource(source.kernel, source.signature, source.constexprs, source.attrs),
        target=GPUTarget("cuda", _capability(target), 32),
        options={"num_warps": source.num_warps, "num_stages": source.num_stages},
    )


def compile_for(target: str, source: KernelSource) -> int:
    """Returns the bytes of shared memory that the kernel needs. Raises if it could not launch."""
    compiled = compile_source(target, source)
    if (shared := compiled.metadata.shared) > SHARED_KIB[target] * 1024:
        raise ValueError(
            f"{compiled.name} needs {shared} bytes of shared memory, of {SHARED_KIB[target]} KiB"
        )
    return shared


def _capability(target: str) -> int:
    return int(target.removeprefix("sm_"))
