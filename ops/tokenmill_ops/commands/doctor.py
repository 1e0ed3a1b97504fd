from typing import Literal

import typer
from pydantic_settings import BaseSettings

from tokenmill.settings import Names, ProcessSettings


class DoctorSettings(BaseSettings):
    model_config = ProcessSettings.model_config

    redis_url: str = ProcessSettings.model_fields["redis_url"].default
    """The store to examine."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device to examine."""
    compile_for: Names = []
    """Only compile the GPU kernels for these targets, such as sm_80,sm_90. Needs no GPU."""


def doctor(settings: DoctorSettings) -> None:
    """Check the device, the store and the kernels."""
    from tokenmill_ops.doctor import compile_kernels, examine

    if settings.compile_for:
        findings = compile_kernels(settings.compile_for)
    else:
        findings = examine(settings.device, settings.redis_url)
    has_failed = False
    for finding in findings:
        print(finding, flush=True)
        has_failed |= finding.verdict == "FAILED"
    if has_failed:
        raise typer.Exit(1)
