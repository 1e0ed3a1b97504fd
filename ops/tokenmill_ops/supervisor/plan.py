"""Turns the settings of `tokenmill serve` into the processes to run."""

import logging
import math
import os
import sys
from collections import Counter
from collections.abc import Mapping

from tokenmill.catalog import pool_for, split_model
from tokenmill_ops.autoscaler import Policy
from tokenmill_ops.flags import as_variables
from tokenmill_ops.store import EmbeddedStore
from tokenmill_ops.supervisor.child import GRACE_SECONDS, Service, tokenmill_command
from tokenmill_ops.supervisor.engine_gpus import place_engines, warn_of_fewer_engines
from tokenmill_ops.supervisor.fleet import Plan
from tokenmill_ops.supervisor.placement import assign_gpus, find_cores, find_gpus
from tokenmill_ops.supervisor.pool import WorkerPool
from tokenmill_ops.supervisor.settings import ServeSettings

_LOOPBACK_FOR_WILDCARD = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_CPU_BATCH_GUESS, _GPU_BATCH_GUESS = 32, 256
_WORKERS_ONLY = ("engine_api_key", "engine_command")  # a command may hold a key too

logger = logging.getLogger(__name__)


def make_plan(
    settings: ServeSettings,
    flag_variables: Mapping[str, str],
    port: int,
    embedded_store: EmbeddedStore | None,
) -> Plan:
    """Every child gets the flags as variables, and reads those that it knows."""
    redis_url = embedded_store.url if embedded_store else settings.redis_url
    variables = {
        **flag_variables,
        **as_variables({"redis_url": redis_url, "port": port}),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # the children share one terminal
    }
    # As arguments, since a folder's name may hold the comma that separates a variable's values.
    models = [f"--model={model}" for model in settings.model]
    grace = settings.drain_seconds + GRACE_SECONDS
    # Empty counts as unset, and also hides a value in the supervisor's own environment.
    public = variables | as_variables(dict.fromkeys(_WORKERS_ONLY, ""))
    services = [
        Service("the front end", tokenmill_command("api", *models), public, grace_seconds=grace),
        Service("the chores", tokenmill_command("chores", *models), public),
    ]
    url = _url(settings.host, port)
    if settings.is_attached:
        placements = place_engines(settings)
        warn_of_fewer_engines(settings, [len(row) for row in placements])
        # An engine's batch is unknown until it runs, and a high guess starts none in vain.
        pools = _pools(settings, variables, placements, _GPU_BATCH_GUESS)
        return Plan(redis_url, embedded_store, services, url, pools, [], compiles_kernels=False)
    gpus = _gpus_by_model(settings)
    cores = [] if gpus or settings.threads else find_cores()
    placements = _gpu_placements(settings, gpus) if gpus else _cpu_placements(settings, len(cores))
    _warn_of_a_lower_maximum(settings, gpus)
    pools = _pools(settings, variables, placements, _GPU_BATCH_GUESS if gpus else _CPU_BATCH_GUESS)
    return Plan(redis_url, embedded_store, services, url, pools, cores)


def metrics_ports_to_open(settings: ServeSettings) -> list[int]:
    """Without those of the workers for which there is no GPU."""
    if not settings.metrics_port:
        return []
    rows = place_engines(settings) if settings.is_attached else _gpus_by_model(settings)
    counts = [len(row) for row in rows]
    return [
        port
        for index in range(len(settings.model))
        for port in _metrics_ports_of(settings, index)[: counts[index] if counts else None]
        if port
    ]


def _metrics_ports_of(settings: ServeSettings, model_index: int) -> list[int | None]:
    """They follow from the flags alone, so that one list of targets suits machines of any size."""
    return settings.metrics_ports[model_index * settings.max_workers :][: settings.max_workers]


def _pools(
    settings: ServeSettings,
    variables: Mapping[str, str],
    placements: list[list[dict[str, str]]],
    batch_guess: int,
) -> list[WorkerPool]:
    max_batch = settings.max_batch or batch_guess
    grace = settings.finish_seconds + GRACE_SECONDS
    pools = []
    for model_index, (model, row) in enumerate(zip(settings.model, placements, strict=True)):
        name, _ = split_model(model)
        command = tokenmill_command("worker", f"--model={model}")
        ports = _metrics_ports_of(settings, model_index)
        services = [
            Service(
                f"worker {index} of {name}",
                command,
                {**variables, **placement, **as_variables({"metrics_port": ports[index]})},
                grace_seconds=grace,
            )
            for index, placement in enumerate(row)
        ]
        policy = Policy(settings.min_workers, len(services), settings.idle_seconds)
        pools.append(
            WorkerPool(name, pool_for(model), services, policy, max_batch, settings.stall_seconds)
        )
    return pools


def _gpus_by_model(settings: ServeSettings) -> list[list[str]]:
    """Empty if the workers run on the CPU."""
    if settings.device == "cpu" or not (gpus := find_gpus()):
        return []
    return assign_gpus(gpus, len(settings.model), settings.max_workers, settings.min_workers)


def _warn_of_a_lower_maximum(settings: ServeSettings, gpus: list[list[str]]) -> None:
    if all(len(row) == settings.max_workers for row in gpus):
        return
    names = (split_model(model)[0] for model in settings.model)
    num_gpus = len({gpu for row in gpus for gpu in row})
    logger.warning(
        "--workers %s stops at %s, because %s, and scaling up never shares one. "
        "For more workers, which divide a GPU's memory, give a fixed number such as --workers %d",
        settings.workers,
        " and ".join(f"{len(row)} for {name}" for name, row in zip(names, gpus, strict=True)),
        "there is only 1 GPU" if num_gpus == 1 else f"there are only {num_gpus} GPUs",
        settings.max_workers,
    )


def _gpu_placements(settings: ServeSettings, gpus: list[list[str]]) -> list[list[dict[str, str]]]:
    """Variables for each worker that may run, by model."""
    variables = {}
    for gpu, num_workers in Counter(gpu for row in gpus for gpu in row).items():
        share = settings.gpu_memory_utilization / num_workers
        if num_workers > 1:
            message = "%d workers share GPU %s, so each may fill %.0f%% of its memory"
            logger.info(message, num_workers, gpu, 100 * share)
        memory = as_variables({"gpu_memory_utilization": share})
        variables[gpu] = memory | {"CUDA_VISIBLE_DEVICES": gpu}
    return [[variables[gpu] for gpu in row] for row in gpus]


def _cpu_placements(settings: ServeSettings, num_cores: int) -> list[list[dict[str, str]]]:
    """Variables for each worker that may run, by model."""
    num_models, fewest, most = len(settings.model), settings.min_workers, settings.max_workers

    def placement(index: int) -> dict[str, str]:
        if settings.threads:
            return {}
        if sys.platform != "linux":  # nothing is pinned there, so the share is a thread count
            return as_variables({"threads": max(1, num_cores // (num_models * most))})
        if fewest == most:
            return {}  # a thread for each core that it is pinned to
        # A worker's threads are fixed but its cores are not, so it gets enough for its largest
        # share. In a smaller one, torch's threads would spin for milliseconds on each other's core.
        smallest_fleet = max(index + 1, fewest) + (num_models - 1) * fewest
        threads = as_variables({"threads": math.ceil(num_cores / smallest_fleet)})
        return threads | {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "1000")}

    return [[placement(index) for index in range(most)]] * num_models


def _url(host: str, port: int) -> str:
    host = _LOOPBACK_FOR_WILDCARD.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
