"""Which GPU or which cores each worker gets. Nothing here imports torch."""

import importlib.metadata
import itertools
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def find_gpus() -> list[str]:
    """Values for CUDA_VISIBLE_DEVICES, one for each GPU that workers can use."""
    # UUIDs, because the driver and CUDA number the devices in different orders.
    return [] if _torch_is_cpu_only() else _visible_of(_ask_driver("uuid"))


def find_gpu_indexes() -> list[str]:
    """The same for an engine that has its own CUDA. Some releases of vLLM cannot read UUIDs."""
    return _visible_of(_ask_driver("index"))


def assign_gpus(
    gpus: Sequence[str], num_models: int, max_workers: int, min_workers: int | None = None
) -> list[list[str]]:
    """Each model's GPUs, one for each worker that it may have. By default it has `max_workers`.

    A worker's memory is fixed when it starts, so a GPU that might be shared later is divided from
    the start. Hence a model gets workers beyond its minimum, or its first, only on unused GPUs.
    """
    required = max_workers if min_workers is None else max(min_workers, 1)
    each, extra = divmod(len(gpus), num_models)
    deck = itertools.cycle(gpus)
    return [
        list(itertools.islice(deck, min(max(each + (model < extra), required), max_workers)))
        for model in range(num_models)
    ]


def find_cores() -> list[int]:
    """The cores that this process may use, with the threads of a physical core side by side."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0), key=_position)


def share_cores(cores: Sequence[int], num_workers: int) -> list[list[int]]:
    """Even shares of neighbouring cores. They overlap only when there are too few."""
    bounds = (len(cores) * worker // max(1, num_workers) for worker in range(num_workers + 1))
    return [list(cores[start : max(end, start + 1)]) for start, end in itertools.pairwise(bounds)]


def move_to_cores(pid: int, cores: Sequence[int]) -> None:
    """Moves every thread of a running process. Only Linux can."""
    if sys.platform != "linux":
        return
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def _torch_is_cpu_only() -> bool:
    try:
        return importlib.metadata.version("torch").endswith("+cpu")
    except importlib.metadata.PackageNotFoundError:
        return True


def _visible_of(installed: list[str]) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not installed:
        return installed
    # CUDA stops reading at the first entry that names no device, such as "" or "-1".
    entries = (entry.strip() for entry in visible.split(","))
    return list(itertools.takewhile(lambda entry: entry[:1].isalnum(), entries))


def _ask_driver(field: str) -> list[str]:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.stdout.split()


def _position(core: int) -> tuple[int, int, int]:
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        package = int((topology / "physical_package_id").read_text())
        return package, int((topology / "core_id").read_text()), core
    except (OSError, ValueError):
        return 0, core, core
