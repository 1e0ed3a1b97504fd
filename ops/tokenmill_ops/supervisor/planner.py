"""Plans each model's workers: their GPUs or threads, and their metrics ports."""

import logging
import math
import os
import sys
from collections.abc import Mapping, Sequence

from tokenmill.catalog import pool_for, split_model
from tokenmill.errors import StartupError
from tokenmill_ops.autoscaler import Policy
from tokenmill_ops.flags import as_variables, variable_for
from tokenmill_ops.supervisor.child import GRACE_SECONDS, Service, tokenmill_command
from tokenmill_ops.supervisor.engine_gpus import (
    find_groups,
    place_engines,
    variables_of_group,
    warn_of_fewer_engines,
)
from tokenmill_ops.supervisor.gpu_shares import divide_memory, find_room, find_unused, names_of
from tokenmill_ops.supervisor.placement import assign_gpus
from tokenmill_ops.supervisor.pool import WorkerPool
from tokenmill_ops.supervisor.preflight import check_port
from tokenmill_ops.supervisor.settings import ServeSettings

_CPU_BATCH_GUESS, _GPU_BATCH_GUESS = 32, 256
_LAST_PORT = 65535

logger = logging.getLogger(__name__)

Placement = dict[str, str]
"""The variables that give one worker its part of the machine."""


class Planner:
    def __init__(
        self,
        settings: ServeSettings,
        variables: Mapping[str, str],
        gpus: Sequence[str],
        num_cores: int,
    ) -> None:
        """`gpus` are for the built-in engine, and empty if it runs on the CPU."""
        self._settings = settings
        self._variables = variables
        self._gpus = find_groups(settings) if settings.is_attached else gpus
        self._num_cores = num_cores
        self._flagged_names = [split_model(model)[0] for model in settings.model]

    def divide(self, models: Sequence[str]) -> list[WorkerPool]:
        """Shares a machine on which no worker runs. Raises StartupError if it is too small."""
        for model in models:
            self._check_engine(model)
        settings = self._settings.model_copy(update={"model": list(models)})
        if settings.is_attached:
            rows = place_engines(settings)
            warn_of_fewer_engines(settings, [len(row) for row in rows])
        elif self._gpus:
            gpus = assign_gpus(self._gpus, len(models), settings.max_workers, settings.min_workers)
            rows = divide_memory(gpus, settings.gpu_memory_utilization)
            _warn_of_a_lower_maximum(settings, gpus)
        else:
            is_fixed = settings.min_workers == settings.max_workers
            is_fixed &= list(models) == self._settings.model
            rows = [self._on_cores(len(models), is_fixed=is_fixed)] * len(models)
        pools: list[WorkerPool] = []
        for model, row in zip(models, rows, strict=True):
            pools.append(self._pool(model, row, pools))
        return pools

    def add(self, model: str, others: Sequence[WorkerPool]) -> WorkerPool:
        """Beside workers that run, and keep what they have. StartupError says what is missing."""
        self._check_engine(model)
        settings = self._settings
        if self._gpus and settings.max_workers:
            row = self._on_spare_gpus(split_model(model)[0], others)
        elif settings.is_attached:
            row = [{}] * settings.max_workers
        else:
            row = self._on_cores(1 + sum(not pool.is_retired for pool in others), is_fixed=False)
        return self._pool(model, row, others)

    def _check_engine(self, model: str) -> None:
        settings, first = self._settings, self._flagged_names[0]
        if split_model(model)[0] == first or not settings.max_workers:
            return
        if settings.engine_url:
            raise StartupError(
                f"the one --engine-url serves {first}, and cannot serve a second model; "
                "use --engine-command with {model}, or start a worker for it yourself"
            )
        if settings.engine_command and "{model}" not in settings.engine_command:
            raise StartupError(f"--engine-command has no {{model}}, so it can only start {first}")

    def _pool(
        self, model: str, row: Sequence[Placement], others: Sequence[WorkerPool]
    ) -> WorkerPool:
        settings, (name, _) = self._settings, split_model(model)
        ports = self._metrics_ports(name, others)
        services = [
            Service(
                f"worker {index} of {name}",
                tokenmill_command("worker", f"--model={model}"),
                {**self._variables, **placement, variable_for("metrics_port"): ports[index]},
                grace_seconds=settings.finish_seconds + GRACE_SECONDS,
                may_retire=True,
            )
            for index, placement in enumerate(row)
        ]
        # An engine's batch is unknown until it runs, and a high guess starts none in vain.
        guess = _GPU_BATCH_GUESS if self._gpus or settings.is_attached else _CPU_BATCH_GUESS
        policy = Policy(settings.min_workers, len(services), settings.idle_seconds)
        max_batch = settings.max_batch or guess
        return WorkerPool(
            name, pool_for(model), services, policy, max_batch, settings.stall_seconds
        )

    def _metrics_ports(self, name: str, others: Sequence[WorkerPool]) -> list[str]:
        """A --model's follow from the flags alone. Any other gets the first free ones above."""
        settings, variable = self._settings, variable_for("metrics_port")
        first, size = settings.metrics_port, settings.max_workers
        if not (first and size):
            return ["" if first is None else str(first)] * size
        taken = {service.variables[variable] for pool in others for service in pool.services}
        if name in self._flagged_names:
            own = list(map(str, settings.metrics_ports_of(self._flagged_names.index(name))))
            if taken.isdisjoint(own):
                return own
        for start in range(first + len(self._flagged_names) * size, _LAST_PORT + 2 - size, size):
            ports = range(start, start + size)
            if taken.isdisjoint(map(str, ports)) and all(map(self._is_free, ports)):
                logger.info("the workers of %s serve metrics from port %d up", name, start)
                return list(map(str, ports))
        logger.warning("the workers of %s serve no metrics: no port is left above %d", name, first)
        return [""] * size

    def _is_free(self, port: int) -> bool:
        try:
            return check_port("127.0.0.1", port) != self._settings.port
        except StartupError:
            return False

    def _on_spare_gpus(self, name: str, others: Sequence[WorkerPool]) -> list[Placement]:
        settings = self._settings
        if leaving := [pool.model for pool in others if pool.is_retired]:
            raise StartupError(f"the old workers of {leaving[0]} hold GPUs until they have stopped")
        fewest, most = max(settings.min_workers, 1), settings.max_workers
        if not settings.is_attached:
            gpus, share = find_room(name, self._gpus, others, settings.gpu_memory_utilization)
            return divide_memory(assign_gpus(gpus, 1, most, fewest), share)[0]
        unused = find_unused(self._gpus, others, fewest)
        if len(unused) < fewest:
            size = len(self._gpus[0].split(","))
            raise StartupError(
                f"its engines need {fewest * size} of the GPUs, and those of {names_of(others)} "
                f"leave {len(unused) * size}; remove a model, or serve it on another machine"
            )
        return [variables_of_group(group) for group in unused[:most]]

    def _on_cores(self, num_models: int, *, is_fixed: bool) -> list[Placement]:
        """`is_fixed` if the flags alone say how many workers run."""
        settings, num_cores = self._settings, self._num_cores
        fewest, most = settings.min_workers, settings.max_workers

        def placement(index: int) -> Placement:
            if settings.threads:
                return {}
            if sys.platform != "linux":  # nothing is pinned there, so the share is a thread count
                return as_variables({"threads": max(1, num_cores // (num_models * most))})
            if is_fixed:
                return {}  # a thread for each core that it is pinned to
            # A worker's threads are fixed but its cores are not, so it gets enough for its largest
            # share. In a smaller one, torch's threads would spin for milliseconds on one core.
            smallest_fleet = max(index + 1, fewest) + (num_models - 1) * fewest
            threads = as_variables({"threads": math.ceil(num_cores / smallest_fleet)})
            return threads | {"GOMP_SPINCOUNT": os.environ.get("GOMP_SPINCOUNT", "1000")}

        return [placement(index) for index in range(most)]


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
