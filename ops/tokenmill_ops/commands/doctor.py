from collections.abc import Iterable
from typing import Literal

import typer
from pydantic import Field

from tokenmill.findings import Finding
from tokenmill.settings import EngineSettings, Names, ProcessSettings


class DoctorSettings(EngineSettings):
    redis_url: str = ProcessSettings.model_fields["redis_url"].default
    """The store to examine."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device to examine."""
    compile_for: Names = Field([])
    """Only compile the GPU kernels for these targets, such as sm_80,sm_90. Needs no GPU."""


def doctor(settings: DoctorSettings) -> None:
    """Check the device, the store and the kernels, or with --engine an attached engine."""
    has_failed = False
    for finding in _examine(settings):
        print(finding, flush=True)
        has_failed |= finding.verdict == "FAILED"
    if has_failed:
        raise typer.Exit(1)


def _examine(settings: DoctorSettings) -> Iterable[Finding]:
    if settings.is_attached and not settings.compile_for:
        from tokenmill_worker.attached.connection import examine_engine

        return examine_engine(settings)
    from tokenmill_ops.doctor import compile_kernels, examine

    if settings.compile_for:
        return compile_kernels(settings.compile_for)
    return examine(settings.device, settings.redis_url)
