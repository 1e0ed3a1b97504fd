"""Gives each engine that a worker starts a group of GPUs of its own.

Groups are never shared: how much memory an engine fills is set in its command, out of our reach.
"""

import logging
import os

from tokenmill.catalog import split_model
from tokenmill.errors import StartupError
from tokenmill_ops.supervisor.parallelism import count_gpus
from tokenmill_ops.supervisor.placement import assign_gpus, find_gpu_indexes
from tokenmill_ops.supervisor.settings import ServeSettings

logger = logging.getLogger(__name__)


def place_engines(settings: ServeSettings) -> list[list[dict[str, str]]]:
    """Variables for each worker that may run, by model. Raises StartupError for too few GPUs."""
    size, num_models = _gpus_per_worker(settings), len(settings.model)
    gpus = _visible_gpus(settings)
    if not gpus:
        return [[{} for _ in range(settings.max_workers)] for _ in settings.model]
    _check_enough(len(gpus), size, num_models * max(settings.min_workers, 1))
    rows = assign_gpus(_group(gpus, size), num_models, settings.max_workers, settings.min_workers)
    return [[variables_of_group(group) for group in row] for row in rows]


def find_groups(settings: ServeSettings) -> list[str]:
    """The GPUs of each engine that there is room for. Empty if none are assigned."""
    gpus = _visible_gpus(settings)
    return _group(gpus, _gpus_per_worker(settings)) if gpus else []


def variables_of_group(group: str) -> dict[str, str]:
    # The driver's indexes follow the bus. The operator's own mean what they do in their order.
    order = {} if "CUDA_VISIBLE_DEVICES" in os.environ else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return {"CUDA_VISIBLE_DEVICES": group, **order}


def warn_of_fewer_engines(settings: ServeSettings, counts: list[int]) -> None:
    """`counts` has the most workers that each model can have."""
    if all(count == settings.max_workers for count in counts):
        return
    names = (split_model(model)[0] for model in settings.model)
    logger.warning(
        "--workers %s stops at %s, because %s and each engine takes %d of its own",
        settings.workers,
        " and ".join(f"{count} for {name}" for name, count in zip(names, counts, strict=True)),
        _there_are_only(len(find_gpu_indexes())),
        _gpus_per_worker(settings),
    )


def _visible_gpus(settings: ServeSettings) -> list[str]:
    return find_gpu_indexes() if _gpus_per_worker(settings) and settings.max_workers else []


def _group(gpus: list[str], size: int) -> list[str]:
    return [",".join(gpus[end - size : end]) for end in range(size, len(gpus) + 1, size)]


def _gpus_per_worker(settings: ServeSettings) -> int:
    if settings.device == "cpu" or not settings.engine_command:
        return 0
    if settings.gpus_per_worker is not None:
        return settings.gpus_per_worker
    return count_gpus(settings.engine, settings.engine_command)


def _check_enough(num_gpus: int, size: int, num_workers: int) -> None:
    if num_gpus < size:
        raise StartupError(
            f"each worker's engine needs {size} GPUs, but {_there_are_only(num_gpus)}; "
            "lower the parallel sizes in --engine-command, or --gpus-per-worker"
        )
    if num_gpus < size * num_workers:
        raise StartupError(
            f"{num_workers} workers need {size * num_workers} GPUs, {size} for each engine, but "
            f"{_there_are_only(num_gpus)}; ask for fewer workers or models, or let every engine "
            "see every GPU with --gpus-per-worker 0"
        )


def _there_are_only(num_gpus: int) -> str:
    return "there is only 1 GPU" if num_gpus == 1 else f"there are only {num_gpus} GPUs"
