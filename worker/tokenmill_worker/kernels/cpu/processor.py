"""What the processor that Numba compiles for can do, and the sizes that follow from it.

`NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` choose another form than the host's best.
"""

from dataclasses import dataclass

from llvmlite import binding
from numba.core import codegen, config


@dataclass(frozen=True, slots=True)
class Form:
    name: str
    lanes: int
    """Floats in one vector. LLVM splits a vector that is wider than a register."""
    tile_rows: int
    """Rows of a matrix tile: two vectors of sums each, in as many registers as can be spared."""
    has_float16: bool
    """Whether an instruction widens float16."""


def choose_form(triple: str, features: str) -> Form:
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        return Form("neon", lanes=8, tile_rows=5, has_float16=True)  # 20 of 32 registers
    if {"avx512f", "avx512bw"} <= enabled:
        return Form("avx512", lanes=16, tile_rows=12, has_float16=True)  # 24 of 32
    if {"avx2", "fma", "f16c"} <= enabled:
        return Form("avx2", lanes=8, tile_rows=6, has_float16=True)  # 12 of 16
    return Form("portable", lanes=8, tile_rows=2, has_float16=False)  # 8 of SSE's 16


TRIPLE: str = binding.get_process_triple()
FORM = choose_form(
    TRIPLE, codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
)
