import json
import sys
from dataclasses import asdict
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import typer
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, NoDecode

from tokenmill.settings import ProcessSettings


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be an http:// or https:// URL")
    return url


def _split_counts(value: Any) -> Any:
    items = [value] if isinstance(value, str) else value
    return [count for item in items for count in str(item).split(",")]


def _parse_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None


class BenchSettings(BaseSettings):
    model_config = ProcessSettings.model_config

    url: Annotated[str, AfterValidator(_check_url)] = "http://127.0.0.1:8000"
    """The server, with or without /v1."""
    api_key: SecretStr | None = None
    """Sent as a bearer token."""
    model: str | None = None
    """The model to ask for. By default, the first that the server lists."""
    endpoint: Literal["completions", "chat"] = "completions"
    """The route to load. Only completions takes prompts of an exact length."""
    clients: Annotated[list[PositiveInt], NoDecode, BeforeValidator(_split_counts)] = [1, 8, 32]
    """Requests in flight at once. Each count, separated by commas, is a run."""
    rate: float | None = Field(None, gt=0)
    """In place of --clients, send this many requests a second at random (Poisson) times."""
    requests: int | None = Field(None, ge=1)
    """Requests in a run. By default two for each client and at least 8, or 64 with --rate."""
    prompt_tokens: int = Field(128, ge=1)
    """The length of each prompt."""
    output_tokens: int = Field(64, ge=1)
    """The length of each reply."""
    logprobs: int | None = Field(None, ge=0)
    """Ask for logprobs with this many alternatives."""
    extra_body: Annotated[dict[str, Any], NoDecode, BeforeValidator(_parse_json)] = {}
    """A JSON object to merge into each request. A null removes that field."""
    warm_up: int = Field(2, ge=0)
    """Requests to send first and leave out of the figures."""
    seed: int | None = None
    """Fixes prompts and arrival times. By default it is new, so that a rerun meets no cache."""
    timeout_seconds: float = Field(600, gt=0)
    """A request fails when the server is silent for this long."""
    format: Literal["table", "json"] = "table"
    """How to print the figures."""


def bench(settings: BenchSettings) -> None:
    """Measure the speed of any OpenAI-compatible server."""
    import uvloop

    from tokenmill_ops.bench.client import Target
    from tokenmill_ops.bench.load import run_benchmark
    from tokenmill_ops.bench.report import render_failures, render_table
    from tokenmill_ops.bench.workload import Clients, Load, PoissonArrivals, Workload

    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    target = Target(settings.url, settings.model, api_key, settings.timeout_seconds)
    workload = Workload(
        endpoint=settings.endpoint,
        prompt_tokens=settings.prompt_tokens,
        output_tokens=settings.output_tokens,
        logprobs=settings.logprobs,
        extra_body=settings.extra_body,
    )
    loads: list[Load] = [Clients(count, settings.requests) for count in settings.clients]
    if settings.rate is not None:
        loads = [PoissonArrivals(settings.rate, settings.requests)]
    report = uvloop.run(
        run_benchmark(target, workload, loads, warm_up=settings.warm_up, seed=settings.seed)
    )
    is_json = settings.format == "json"
    print(json.dumps(asdict(report), indent=2) if is_json else render_table(report))
    if failures := render_failures(report):
        print(failures, file=sys.stderr)
        raise typer.Exit(1)
