"""`tokenmill status`: /v1/fleet as tables."""

import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Self

import httpx
import msgspec
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from tokenmill.broker.fleet import WorkerReport
from tokenmill.errors import StartupError
from tokenmill.logs import printable

_TIMEOUT_SECONDS = 10
_PIPE_COLUMNS = 240


class Model(msgspec.Struct):
    model: str
    live_workers: int
    wanted_workers: int


class Queue(msgspec.Struct):
    model: str
    lane: str
    unfinished: int
    waiting: int
    oldest_waiting_seconds: float


class Unserved(msgspec.Struct):
    model: str
    lane: str
    jobs: int
    message: str
    since: float


class Fleet(msgspec.Struct):
    models: list[Model]
    queues: list[Queue]
    workers: list[WorkerReport]
    unserved: list[Unserved] = []


class FleetReader:
    def __init__(self, url: str, api_key: str | None) -> None:
        if api_key and not re.fullmatch(r"[!-~]+", api_key):
            raise StartupError("--api-key may hold only visible ASCII characters")
        try:
            self._url = httpx.URL(url.rstrip("/").removesuffix("/v1") + "/v1/fleet")
        except httpx.InvalidURL as error:
            raise StartupError(f"--url: {error}") from None
        self._public_url = self._url.copy_with(userinfo=b"")
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._client = httpx.Client(headers=headers, timeout=_TIMEOUT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def read(self) -> Fleet:
        url = self._public_url
        try:
            reply = self._client.get(self._url)
        except httpx.HTTPError as error:
            raise StartupError(printable(f"cannot reach {url}: {error}")) from None
        if reply.status_code == 401:
            raise StartupError(f"{url} needs a valid key: set TOKENMILL_API_KEY or --api-key")
        if not reply.is_success:
            raise StartupError(printable(f"{url} answered {reply.status_code}: {_cause(reply)}"))
        try:
            return msgspec.json.decode(reply.content, type=Fleet)
        except (msgspec.DecodeError, UnicodeError):
            raise StartupError(f"{url} did not answer as a tokenmill front end does") from None


def show(reader: FleetReader) -> None:
    _console().print(render(reader.read(), time.time()))


def watch(reader: FleetReader, interval_seconds: float) -> None:
    """Outlasts a server that goes away, but not one that is wrong from the start."""
    console, view = _console(), render(reader.read(), time.time())
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
        while True:
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, "")
            time.sleep(interval_seconds)
            try:
                view = render(reader.read(), time.time())
            except StartupError as error:
                view = Text(str(error), style="red")


def render(fleet: Fleet, now: float) -> RenderableType:
    models = _table(
        ["Model"],
        ["Workers", "Wanted", "Tokens/s"],
        (_model_row(model, fleet.workers) for model in fleet.models),
    )
    queues = _table(
        ["Model", "Lane"], ["Running", "Waiting", "Longest wait"], map(_queue_row, fleet.queues)
    )
    workers = _table(
        ["Worker", "Model", "Weights", "Device"],
        ["Up", "Context", "Jobs", "Batch", "KV", "Tokens/s"],
        (_worker_row(worker, now) for worker in fleet.workers),
    )
    return Group(
        models,
        "",
        queues,
        *(_unserved_line(each, now) for each in fleet.unserved),
        "",
        workers if fleet.workers else "No worker is running.",
    )


def _console() -> Console:
    console = Console()
    return console if console.is_terminal else Console(width=_PIPE_COLUMNS)


def _cause(reply: httpx.Response) -> str:
    try:
        return str(reply.json()["error"]["message"])[:300]
    except (ValueError, LookupError, TypeError):
        return reply.reason_phrase


def _table(names: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in names:
        table.add_column(name, overflow="fold")
    for figure in figures:
        table.add_column(figure, justify="right", no_wrap=True)
    for row in rows:
        # A plain string would be read as rich's markup, and an escape code by the terminal.
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    return table


def _model_row(model: Model, workers: Iterable[WorkerReport]) -> Sequence[object]:
    rate = sum(worker.tokens_per_second for worker in workers if worker.model == model.model)
    return model.model, model.live_workers, model.wanted_workers, f"{rate:,.0f}"


def _queue_row(queue: Queue) -> Sequence[object]:
    wait = _duration(queue.oldest_waiting_seconds) if queue.waiting else "-"
    running = queue.unfinished - queue.waiting
    return queue.model, queue.lane, f"{running:,}", f"{queue.waiting:,}", wait


def _unserved_line(each: Unserved, now: float) -> Text:
    jobs = f"{each.jobs:,} {each.lane} {'job' if each.jobs == 1 else 'jobs'} of {each.model}"
    since = _duration(now - each.since)
    return Text(printable(f"{jobs} could not run for {since}. {each.message}"), style="yellow")


def _worker_row(worker: WorkerReport, now: float) -> Sequence[object]:
    return (
        f"{worker.id} (draining)" if worker.is_draining else worker.id,
        worker.model,
        worker.weights[:8],
        worker.device,
        _duration(now - worker.started_at),
        f"{worker.max_model_len:,}",
        worker.running_jobs,
        f"{worker.running_sequences}/{worker.max_batch}",
        f"{worker.kv_usage:.0%}",
        f"{worker.tokens_per_second:,.0f}",
    )


def _duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.1f} s"
