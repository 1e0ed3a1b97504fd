"""Every setting, declared once. Each field is a flag and a TOKENMILL_ environment variable."""

import json
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tokenmill.engines import EngineName

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_HOUR = 3600.0
_SHORTEST_CONTEXT = 16


def _split_commas(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        items = json.loads(value)
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return items
    return [item.strip() for item in value.split(",") if item.strip()]


Names = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]
"""A repeatable flag. Its environment variable is separated by commas, or is a JSON array."""


def _check_engine_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be an http:// or https:// URL")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("takes no user, password or query; a key goes in TOKENMILL_ENGINE_API_KEY")
    return url.rstrip("/").removesuffix("/v1")


def _check_engine_command(command: str) -> str:
    if not any("{port}" in word for word in shlex.split(command)):
        raise ValueError("must have {port} where the engine takes the port to listen on")
    return command


def _check_engine_key(key: str) -> str:
    if not (key.isascii() and key.strip().isprintable()):
        raise ValueError("must be printable ASCII")
    return key.strip()


def _as_browsers_write(origin: str) -> str:
    if origin == "*":
        return origin
    form = r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?"
    match = re.fullmatch(form, origin.strip().lower())
    if not match or int(match[3] or 0) > 65535:
        raise ValueError(f"must be * or SCHEME://HOST[:PORT], with no path, and not {origin!r}")
    scheme, host, port = match[1], match[2].encode("idna").decode(), int(match[3] or 0)
    is_usual = port in (0, {"http": 80, "https": 443}.get(scheme))
    return f"{scheme}://{host}" if is_usual else f"{scheme}://{host}:{port}"


def _check_origins(origins: list[str]) -> list[str]:
    return [_as_browsers_write(origin) for origin in origins]


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "tokenmill"


class ProcessSettings(BaseSettings):
    """What every process of a fleet takes. A field's docstring is its help text."""

    model_config = SettingsConfigDict(
        env_prefix="TOKENMILL_",
        env_ignore_empty=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
    )

    redis_url: str = "redis://127.0.0.1:6379"
    """The store: a redis://, rediss://, unix://, redis+sentinel:// or redis+cluster:// URL."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to show."""
    log_format: Literal["text", "json"] = "text"
    """Lines for people, or one JSON object a line."""
    summary_seconds: float = Field(10, ge=0)
    """How often a busy process logs its throughput and latency. 0 is never."""
    otlp_endpoint: str | None = None
    """Send OpenTelemetry traces to this OTLP/HTTP collector. Needs the `tracing` extra."""


class SubmitterSettings(ProcessSettings):
    """What front ends and chores share, since both turn requests into jobs."""

    model: Names = Field([DEFAULT_MODEL], min_length=1)
    """[NAME=]SOURCE[@REVISION]: a Hugging Face name or a folder. NAME serves it under another
    name, and REVISION is a branch, tag or commit. Repeatable."""
    data_dir: Path = Field(default_factory=_default_data_dir)
    """Where to keep data on this machine."""
    logits_processor: Names = []
    """An installed logits processor that requests may use. Repeatable."""
    files_url: str | None = None
    """Where files and batch results go, such as s3://bucket/prefix. By default, in --data-dir."""
    webhooks: Names = Field([], repr=False)
    """TENANT:SECRET:URL, repeatable. Use the variable, since other users can see a flag."""
    max_queued_jobs: int = Field(1_000_000, ge=1)
    """Unfinished jobs in one lane of one model, past which requests get 429."""
    max_attempts: int = Field(3, ge=2)
    """A job fails after this many tries in a row in which its worker was lost or had a fault."""
    max_model_len: int | None = Field(None, ge=_SHORTEST_CONTEXT)
    """Serve a shorter context than the model's own: the prompt's and the reply's tokens."""
    engine: EngineName = "builtin"
    """The workers' engine. While no worker runs, what it cannot honour is refused at once."""
    chat_template: Names = []
    """[NAME=]FILE: a Jinja template in place of the model's own. NAME says for which model, and
    by default it is for all. Repeatable."""
    reply_format: Names = []
    """[NAME=]FORMAT: how the model writes calls and thoughts, such as qwen3_coder. By default the
    chat template shows it. Repeatable."""
    strict_requests: bool = False
    """Refuse a request that asks for anything that would be left undone, such as a hosted tool."""

    @property
    def files_location(self) -> str:
        return self.files_url or str(self.data_dir / "files")


class ApiSettings(SubmitterSettings):
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on."""
    api_keys: Names = Field([], repr=False)
    """TENANT:KEY, repeatable. Prefer the variable, since other users can see a flag."""
    admin_keys: Names = Field([], repr=False)
    """A key for /v1/admin, repeatable. Prefer the variable, since other users can see a flag."""
    admin_key_file: Path | None = None
    """A file that holds one more admin key. With no admin key, `serve` keeps one in --data-dir."""
    allow_anonymous: bool = False
    """Listen beyond loopback although no keys are set."""
    allow_origin: Annotated[Names, AfterValidator(_check_origins)] = []
    """Let web pages from this origin, such as https://app.example.com, call the API. * is any.
    Repeatable."""
    tenant_max_queued_jobs: Names = []
    """Unfinished jobs that a tenant may have: N for every tenant, or TENANT:N. Repeatable."""
    tenant_tokens_per_minute: Names = []
    """Prompt and output tokens that a tenant may use: N or TENANT:N. Repeatable."""
    shards: int = Field(1, ge=1, le=256)
    """Spread each model over this many slots of a Redis Cluster. It can be raised, not lowered."""
    deadline_seconds: float = Field(24 * _HOUR, gt=0)
    """A job that has not ended this long after its submission expires."""
    retention_seconds: float = Field(24 * _HOUR, gt=0)
    """How long to keep an ended job that was submitted, stored or given an idempotency key."""
    foreground_retention_seconds: float = Field(600, gt=0)
    """How long to keep any other ended job."""
    batch_retention_seconds: int = Field(30 * 24 * 3600, ge=1, le=10**10)
    """How long to keep an ended batch, and a batch's file that has no expiry of its own."""
    keep_alive_seconds: float = Field(10, gt=0)
    """The silence after which a stream gets a keep-alive comment."""
    header_timeout_seconds: float = Field(30, gt=0)
    """How long a client may take to send a request's headers."""
    body_timeout_seconds: float = Field(30, gt=0)
    """The longest pause in a request's body. A body that keeps arriving may take any time."""
    body_memory_mib: int = Field(256, ge=16)
    """The most that the JSON bodies being received may hold together."""
    drain_seconds: float = Field(5, ge=0)
    """How long open requests get to finish at shutdown."""


class ChoresSettings(SubmitterSettings):
    chores_redis_url: str | None = None
    """A store for rq alone, which a cluster needs. Losing it loses no work."""
    batch_window: int | None = Field(None, ge=1)
    """A batch's rows in the queues at once. By default 4 times the sum of the workers'
    --max-batch, and at least 1024."""


class EngineSettings(BaseSettings):
    """Which model runs, and on which engine. A worker and `tokenmill doctor` take these."""

    model_config = ProcessSettings.model_config

    model: str = DEFAULT_MODEL
    """[NAME=]SOURCE[@REVISION]: a Hugging Face name or a folder. NAME serves it under another
    name, and REVISION is a branch, tag or commit."""
    engine: EngineName = "builtin"
    """What runs the model: tokenmill's own engine, or a server that the worker attaches to."""
    engine_url: Annotated[str, AfterValidator(_check_engine_url)] | None = None
    """The address of a running engine."""
    engine_command: Annotated[str, AfterValidator(_check_engine_command)] | None = Field(
        None, repr=False
    )
    """Start the engine with this command, in place of --engine-url. {port} stands for a free
    port, {model} and {revision} for those parts of --model, and {task_flags} for the engine's
    flags for a model that embeds or reranks."""
    engine_api_key: Annotated[str, AfterValidator(_check_engine_key)] | None = Field(
        None, repr=False
    )
    """The engine's API key. Use the variable, since other users can see a flag."""
    engine_start_seconds: float = Field(1800, gt=0)
    """How long to wait for an engine to be ready."""

    @property
    def is_attached(self) -> bool:
        return self.engine != "builtin"

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        num_given = bool(self.engine_url) + bool(self.engine_command)
        if self.is_attached and num_given != 1:
            raise ValueError(
                f"--engine {self.engine} needs one of --engine-url and --engine-command"
            )
        if num_given and not self.is_attached:
            raise ValueError("--engine-url and --engine-command need --engine, to say which it is")
        return self


# What only the built-in engine can act on. An attached one has flags of its own for these.
_BUILT_IN_ONLY = (
    "max_step_tokens",
    "prompt_tokens_per_stream",
    "gpu_memory_utilization",
    "quantize",
    "speculate",
    "kernels",
    "trust_remote_code",
    "logits_processor",
)


class WorkerSettings(EngineSettings, ProcessSettings):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to compute."""
    threads: int | None = Field(None, ge=1)
    """CPU threads. By default, one for each core that the process may use."""
    max_batch: int | None = Field(None, ge=1)
    """Sequences in one step. By default 32 on a CPU and 256 on a GPU, or what an attached engine
    states."""
    max_step_tokens: int | None = Field(None, ge=1)
    """Tokens in one step. By default 256 on a CPU and 4096 on a GPU."""
    prompt_tokens_per_stream: int | None = Field(None, ge=0)
    """Keeps streams steady. While one flows, a step reads at most this many prompt tokens for each
    interactive sequence, counting 8 or more. 0 is no limit, and a GPU's default. On a CPU the
    default is 3, or an 80th of `--max-step-tokens` if that is more."""
    kv_cache_tokens: int | None = Field(None, ge=1)
    """The size of the KV cache. By default it follows from the model and the memory."""
    max_model_len: int | None = Field(None, ge=_SHORTEST_CONTEXT)
    """Serve a shorter context than the model's own: the prompt's and the reply's tokens."""
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    """The share of the GPU's memory that the worker may fill."""
    quantize: Literal["int8"] | None = None
    """Quantise the weights while loading them."""
    speculate: Literal["off", "ngram"] = "off"
    """Draft tokens from the text so far and verify them in one forward pass."""
    kernels: Literal["auto", "torch"] = "auto"
    """The tuned kernels for the device, or their plain torch twins."""
    trust_remote_code: bool = False
    """Allow a checkpoint to run Python code that it ships."""
    logits_processor: Names = []
    """An installed logits processor that requests may use. Repeatable."""
    lease_seconds: float = Field(10, gt=0)
    """How long this worker may be silent before others take over its jobs."""
    stall_seconds: float = Field(60, gt=0)
    """A step that takes longer counts as hung, as does an attached engine that gives no token for
    this long. The worker's jobs then move on."""
    finish_seconds: float = Field(300, ge=0)
    """After SIGTERM, how long to go on with jobs whose weights no other worker has."""
    continue_across_weights: bool = False
    """Continue jobs that were begun on other weights, once no worker has those."""
    metrics_port: int | None = Field(None, ge=0, le=65535)
    """Serve Prometheus metrics on this port."""

    @model_validator(mode="after")
    def _check_built_in_settings(self) -> Self:
        for name in _BUILT_IN_ONLY if self.is_attached else ():
            if getattr(self, name) != WorkerSettings.model_fields[name].default:
                flag = "--" + name.replace("_", "-")
                raise ValueError(
                    f"{flag} is for the built-in engine, and cannot reach {self.engine}"
                )
        return self
