"""Reads from an engine's command how many GPUs it will use."""

import itertools
import math
import re

# Each way to split a model that takes more GPUs, with its spellings. The short ones include the
# abbreviations that argparse accepts. Expert parallelism divides the GPUs that these give.
_TENSOR = ("tensor-parallel-size", "tensor-parallel", "tp-size", "tp")
_PIPELINE = ("pipeline-parallel-size", "pipeline-parallel", "pp-size", "pp")
_DATA = ("data-parallel-size", "data-parallel", "dp-size", "dp")
_LOCAL_DATA = ("data-parallel-size-local", "dpl")
_AXES_BY_ENGINE = {
    "vllm": (_TENSOR, _PIPELINE, _DATA, ("prefill-context-parallel-size", "pcp")),
    "sglang": (_TENSOR, _PIPELINE, _DATA),
    "trtllm": (_TENSOR, _PIPELINE, ("context-parallel-size", "cp-size")),
}


def count_gpus(engine: str, command: str) -> int:
    """The product of the parallel sizes that the command's flags state, and otherwise 1."""
    # Not shlex, which would not look inside the script of `sh -c '...'`.
    words = re.split(r"""[\s='";]+""", command.replace("_", "-"))

    def size_of(spellings: tuple[str, ...]) -> int:
        stated = [
            int(value)
            for flag, value in itertools.pairwise(words)
            if flag.startswith("-") and flag.lstrip("-") in spellings and value.isdecimal()
        ]
        return stated[-1] if stated else 0

    sizes = {axis: size_of(axis) for axis in _AXES_BY_ENGINE.get(engine, ())}
    if engine == "vllm":  # its other replicas are on other machines
        sizes[_DATA] = size_of(_LOCAL_DATA) or sizes[_DATA]
    if "--enable-dp-attention" in words:  # SGLang's replicas are then parts of the tensor group
        sizes[_DATA] = 1
    return math.prod(size or 1 for size in sizes.values())
