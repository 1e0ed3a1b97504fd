"""How much of each GPU the workers hold, and what is left for a model that is added."""

import logging
from collections import Counter
from collections.abc import Sequence

from tokenmill.errors import StartupError
from tokenmill_ops.flags import variable_for
from tokenmill_ops.supervisor.pool import WorkerPool

logger = logging.getLogger(__name__)


def find_unused(gpus: Sequence[str], pools: Sequence[WorkerPool], wanted: int) -> list[str]:
    """Of `gpus`, those that no pool has. For `wanted`, pools give up GPUs kept for scaling up.

    Each of `gpus` is a value of CUDA_VISIBLE_DEVICES, which for an engine may name several.
    """
    unused = [gpu for gpu in gpus if gpu not in _shares_held(pools)]
    if len(unused) + sum(len(pool.spare_services) for pool in pools) < wanted:
        return unused
    for _ in range(wanted - len(unused)):
        pool = max(pools, key=lambda pool: len(pool.spare_services))
        pool.give_up(pool.spare_services[-1])
        message = "%s gives up an idle GPU, and now scales up to %d workers"
        logger.warning(message, pool.model, pool.policy.max_workers)
    return [gpu for gpu in gpus if gpu not in _shares_held(pools)]


def find_room(
    name: str, gpus: Sequence[str], pools: Sequence[WorkerPool], utilization: float
) -> tuple[list[str], float]:
    """GPUs for the built-in engine, and the part of each that the model may fill."""
    if unused := find_unused(gpus, pools, 1):
        return unused, utilization
    shares = _shares_held(pools)
    gpu = min(gpus, key=shares.__getitem__)
    held = round(shares[gpu], 6)
    # A whole share if there is room, or else what removed models have left of a divided one.
    share = utilization if round(held + utilization, 6) <= 1 else round(utilization - held, 6)
    if share <= 0:
        raise StartupError(
            f"it needs {utilization:.0%} of a GPU's memory, and the workers of {names_of(pools)} "
            f"leave at most {1 - held:.0%}; remove a model, or restart `serve`, which then "
            "divides the GPUs among all models"
        )
    logger.info("%s gets %.0f%% of the memory of GPU %s, which it shares", name, 100 * share, gpu)
    return [gpu], share


def names_of(pools: Sequence[WorkerPool]) -> str:
    return ", ".join(pool.model for pool in pools)


def _shares_held(pools: Sequence[WorkerPool]) -> dict[str, float]:
    """The part of each GPU's memory that workers may fill, whether or not they run now."""
    shares: dict[str, float] = {}
    for service in (service for pool in pools for service in pool.services):
        if gpu := service.variables.get("CUDA_VISIBLE_DEVICES"):
            share = service.variables.get(variable_for("gpu_memory_utilization")) or 1
            shares[gpu] = shares.get(gpu, 0) + float(share)
    return shares


def divide_memory(rows: Sequence[Sequence[str]], utilization: float) -> list[list[dict[str, str]]]:
    """From each model's GPUs, one a worker, to each worker's variables."""
    variables = {}
    for gpu, num_workers in Counter(gpu for row in rows for gpu in row).items():
        share = utilization / num_workers
        if num_workers > 1:
            message = "%d workers share GPU %s, so each may fill %.0f%% of its memory"
            logger.info(message, num_workers, gpu, 100 * share)
        memory = {variable_for("gpu_memory_utilization"): str(share)}
        variables[gpu] = memory | {"CUDA_VISIBLE_DEVICES": gpu}
    return [[variables[gpu] for gpu in row] for row in rows]
