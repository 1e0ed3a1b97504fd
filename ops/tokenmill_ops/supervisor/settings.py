"""The settings of `tokenmill serve`: those of the processes that it runs, and how many workers."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from tokenmill.settings import ApiSettings, ChoresSettings, WorkerSettings

_MOST_WORKERS = 1024


def _parse_workers(workers: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", workers):
        fewest, most = int(match[1]), int(match[2] or match[1])
        if fewest <= most <= _MOST_WORKERS:
            return fewest, most
    raise ValueError(f"must be N or MIN:MAX, with MIN <= MAX <= {_MOST_WORKERS}")


def _check_workers(workers: str) -> str:
    _parse_workers(workers)
    return workers


# `model` is a list for a front end and one name for a worker. The front end's wins.
class ServeSettings(ApiSettings, ChoresSettings, WorkerSettings):
    redis_url: str = ""
    """The store, as for `api`. By default, an embedded one in --data-dir."""
    store_memory_mib: int | None = Field(None, ge=1)
    """The embedded store's memory, past which requests get 429. By default a quarter of RAM."""
    metrics_port: int | None = Field(None, ge=0, le=65535)
    """The first worker serves Prometheus metrics on this port, the next on the one above."""
    workers: Annotated[str, AfterValidator(_check_workers)] = "1"
    """Workers for each model: a number, or MIN:MAX to follow the backlog, up to one a GPU."""
    gpus_per_worker: int | None = Field(None, ge=0)
    """GPUs for each engine that --engine-command starts. By default, the product of the command's
    parallel sizes. With 0, every engine sees every GPU."""
    idle_seconds: float = Field(300, ge=0)
    """Drain a worker above the minimum once it has not been needed for this long."""

    @property
    def min_workers(self) -> int:
        return _parse_workers(self.workers)[0]

    @property
    def max_workers(self) -> int:
        return _parse_workers(self.workers)[1]

    @property
    def metrics_ports(self) -> list[int | None]:
        """One for each worker up to the maximum of --workers, model by model."""
        first, count = self.metrics_port, len(self.model) * self.max_workers
        return [first + index if first else first for index in range(count)]

    def metrics_ports_of(self, model_index: int) -> list[int | None]:
        """They follow from the flags alone, so that one list of targets suits any machine."""
        return self.metrics_ports[model_index * self.max_workers :][: self.max_workers]

    @model_validator(mode="after")
    def _check_metrics_ports(self) -> Self:
        for port in filter(None, self.metrics_ports):
            if port > 65535 or port == self.port:
                raise ValueError(f"--metrics-port: a worker would get port {port}, and cannot")
        return self

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        """Replaces a worker's check: with --workers 0, --engine is for the front end alone."""
        if self.max_workers or self.engine_url or self.engine_command:
            super()._check_engine()  # type: ignore[operator]
        if self.gpus_per_worker is not None and not self.engine_command:
            raise ValueError("--gpus-per-worker is for engines that --engine-command starts")
        if len(self.model) > 1 and self.engine_url:
            raise ValueError(
                "one --engine-url cannot serve several models; use --engine-command with {model}"
            )
        if len(self.model) > 1 and self.engine_command and "{model}" not in self.engine_command:
            raise ValueError("with several models, --engine-command must have {model}")
        return self
