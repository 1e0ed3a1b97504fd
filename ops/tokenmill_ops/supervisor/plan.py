"""Turns the settings of `tokenmill serve` into the processes to run."""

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
from tokenmill_ops.supervisor.fleet import Plan
from tokenmill_ops.supervisor.placement import assign_gpus, find_cores, find_gpus
from tokenmill_ops.supervisor.pool import WorkerPool
from tokenmill_ops.supervisor.settings import ServeSettings

_LOOPBACK_FOR_WILDCARD = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
_CPU_BATCH_GUESS, _GPU_BATCH_GUESS = 32, 256


def make_plan(
    settings: ServeSettings,
    flag_variables: Mapping[str, str],
    port: int,
    embedded_store: EmbeddedStore | None,
) -> Plan:
    """Every child gets every flag as a variable, and reads those that it knows."""
    redis_url = embedded_store.url if embedded_store else settings.redis_url
    variables = {
        **flag_variables,
        **as_variables({"redis_url": redis_url, "port": port}),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # everything has been downloaded
    }
    # As arguments, since a folder's name may hold the comma that separates a variable's values.
    models = [f"--model={model}" for model in settings.model]
    grace = settings.drain_seconds + GRACE_SECONDS
    services = [
        Service("the front end", tokenmill_command("api", *models), variables, grace_seconds=grace),
        Service("the chores", tokenmill_command("chores", *models), variables),
    ]
    gpus = [] if settings.device == "cpu" else find_gpus()
    cores = [] if gpus or settings.threads else find_cores()
    placements = _gpu_placements(settings, gpus) if gpus else _cpu_placements(settings, len(cores))
    pools = _pools(settings, variables, placements, bool(gpus))
    return Plan(redis_url, embedded_store, services, _url(settings.host, port), pools, cores)


def _pools(
    settings: ServeSettings,
    variables: Mapping[str, str],
    placements: list[dict[str, str]],
    has_gpus: bool,
) -> list[WorkerPool]:
    policy = Policy(settings.min_workers, settings.max_workers, settings.idle_seconds)
    max_batch = settings.max_batch or (_GPU_BATCH_GUESS if has_gpus else _CPU_BATCH_GUESS)
    own_variables = (
        {**variables, **placement, **as_variables({"metrics_port": port})}
        for placement, port in zip(placements, settings.metrics_ports, strict=True)
    )
    grace = settings.finish_seconds + GRACE_SECONDS
    pools = []
    for model in settings.model:
        name, _ = split_model(model)
        command = tokenmill_command("worker", f"--model={model}")
        services = [
            Service(f"worker {index} of {name}", command, next(own_variables), grace_seconds=grace)
            for index in range(policy.max_workers)
        ]
        pools.append(
            WorkerPool(name, pool_for(model), services, policy, max_batch, settings.stall_seconds)
        )
    return pools


def _gpu_placements(settings: ServeSettings, gpus: list[str]) -> list[dict[str, str]]:
    """Variables for each worker that may run, model by model."""
    rows = assign_gpus(gpus, len(settings.model), settings.max_workers)
    assigned = [gpu for row in rows for gpu in row]
    sharers = Counter(assigned)
    return [
        as_variables({"gpu_memory_utilization": settings.gpu_memory_utilization / sharers[gpu]})
        | {"CUDA_VISIBLE_DEVICES": gpu}
        for gpu in assigned
    ]


def _cpu_placements(settings: ServeSettings, num_cores: int) -> list[dict[str, str]]:
    """Variables for each worker that may run, model by model."""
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

    return [placement(index) for index in range(most)] * num_models


def _url(host: str, port: int) -> str:
    host = _LOOPBACK_FOR_WILDCARD.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
