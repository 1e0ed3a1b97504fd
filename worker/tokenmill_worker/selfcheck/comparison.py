"""The outcome of one comparison, and what a worker does about a failed one."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from tokenmill.errors import StartupError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Comparison:
    kernel: str
    passed: bool
    detail: str


def compare(
    kernel: str, device: torch.device, measure_error: Callable[[], float], tolerance: float
) -> Comparison:
    """A kernel that raises has failed. One that breaks the device leaves nothing to serve on."""
    try:
        error = measure_error()
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel's
    except Exception as failure:
        return failed(kernel, device, failure)
    return Comparison(kernel, error <= tolerance, f"error {error:.2g}, of {tolerance:g} allowed")


def failed(kernel: str, device: torch.device, failure: Exception) -> Comparison:
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise StartupError(
                f"the GPU failed during the check of {kernel} ({summary(error)}): "
                "try --kernels torch"
            ) from error
    return Comparison(kernel, False, summary(failure))


def summary(error: BaseException) -> str:
    """One line. Triton's errors begin with pages of source, and keep the reason in their cause."""
    while error.__cause__:
        error = error.__cause__
    message = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: " + " ".join(message.split())[:300]


def report_fallbacks(comparisons: Iterable[Comparison]) -> list[str]:
    """Logs the failed comparisons, and returns their kernels' names."""
    failures = [comparison for comparison in comparisons if not comparison.passed]
    for failure in failures:
        remedy = "without them" if failure.kernel == "graphs" else "with its torch twin"
        logger.warning(
            "%s failed the check (%s): serving %s", failure.kernel, failure.detail, remedy
        )
    return [failure.kernel for failure in failures]
