"""Says in one line what keeps this machine from running `make gpu-check`, if anything does."""

import sys
from importlib.util import find_spec

NEEDED = ("torch", "triton", "numpy", "pytest", "transformers")


def obstacle() -> str | None:
    problems = []
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        problems.append(f"{sys.executable} lacks {', '.join(missing)}")
    if "torch" not in missing:
        import torch

        if not torch.cuda.is_available():
            problems.append("torch finds no CUDA GPU")
    return "; ".join(problems) or _why_triton_cannot_launch()


def _why_triton_cannot_launch() -> str | None:
    """Its first use of a card builds a C extension."""
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton needs a C compiler and Python's headers ({error!r})"
    return None


if __name__ == "__main__":
    if cause := obstacle():
        sys.exit(f"gpu-check cannot run: {cause}")
