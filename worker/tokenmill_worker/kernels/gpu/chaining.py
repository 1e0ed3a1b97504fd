"""Lets a kernel start while the one before it still runs, which cards from sm_90 on can do.

CUDA calls this programmatic dependent launch. A decode step has hundreds of kernels that run for a
few microseconds, so the pause between two of them counts.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LEAST_CAPABILITY = 90


def can_chain(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor >= LEAST_CAPABILITY


def chain_options(is_chained: bool) -> dict[str, int]:
    """For the launch of a kernel that calls `await_inputs`."""
    return {"CHAINED": True, "launch_pdl": True} if is_chained else {"CHAINED": False}


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """Waits for every earlier kernel to end, and lets the next one start.

    A program calls it before it touches memory that another kernel of the step writes or frees.
    """
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
