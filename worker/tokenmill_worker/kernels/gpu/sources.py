"""Describes a kernel to the compiler in the way that a launch would, but with no device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class KernelSource:
    """What `triton.compile` needs."""

    kernel: Any
    signature: dict[str, str]
    constexprs: dict[str, int]
    num_warps: int
    num_stages: int

    @property
    def attrs(self) -> dict[tuple[int], list[list[str | int]]]:
        """A launch tells the compiler that pointers are aligned, and gets other code for it."""
        kinds = enumerate(self.signature.values())
        return {(place,): [["tt.divisibility", 16]] for place, kind in kinds if kind[0] == "*"}


def describe(kernel: Any, types: Mapping[str, str], options: Mapping[str, int]) -> KernelSource:
    """`options` are a launch's keyword arguments. The other arguments are looked up in `types`."""
    return KernelSource(
        kernel,
        {name: "constexpr" if name in options else types[name] for name in kernel.arg_names},
        {name: options[name] for name in kernel.arg_names if name in options},
        options.get("num_warps", 4),
        options.get("num_stages", 3),
    )
