"""`tokenmill status`: /v1/fleet as tables."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from tokenmill.broker.fleet import WorkerReport
from tokenmill.errors import StartupError
from tokenmill.logs import printable
from tokenmill_ops.front_end import FrontEnd
from tokenmill_ops.tables import duration, make_table, open_console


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


class FleetReader(FrontEnd):
    def read(self) -> Fleet:
        return self.call("GET", "/fleet", Fleet)


def show(reader: FleetReader) -> None:
    open_console().print(render(reader.read(), time.time()), crop=False)


def watch(reader: FleetReader, interval_seconds: float) -> None:
    """Outlasts a server that goes away, but not one that is wrong from the start."""
    console, view = open_console(), render(reader.read(), time.time())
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
    models = make_table(
        ["Model"],
        ["Workers", "Wanted", "Tokens/s"],
        (_model_row(model, fleet.workers) for model in fleet.models),
    )
    queues = make_table(
        ["Model", "Lane"], ["Running", "Waiting", "Longest wait"], map(_queue_row, fleet.queues)
    )
    workers = make_table(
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


def _model_row(model: Model, workers: Iterable[WorkerReport]) -> Sequence[object]:
    rate = sum(worker.tokens_per_second for worker in workers if worker.model == model.model)
    return model.model, model.live_workers, model.wanted_workers, f"{rate:,.0f}"


def _queue_row(queue: Queue) -> Sequence[object]:
    wait = duration(queue.oldest_waiting_seconds) if queue.waiting else "-"
    running = queue.unfinished - queue.waiting
    return queue.model, queue.lane, f"{running:,}", f"{queue.waiting:,}", wait


def _unserved_line(each: Unserved, now: float) -> Text:
    jobs = f"{each.jobs:,} {each.lane} {'job' if each.jobs == 1 else 'jobs'} of {each.model}"
    since = duration(now - each.since)
    return Text(printable(f"{jobs} could not run for {since}. {each.message}"), style="yellow")


def _worker_row(worker: WorkerReport, now: float) -> Sequence[object]:
    return (
        f"{worker.id} (draining)" if worker.is_draining else worker.id,
        worker.model,
        worker.weights[:8],
        worker.device,
        duration(now - worker.started_at),
        f"{worker.max_model_len:,}",
        worker.running_jobs,
        f"{worker.running_sequences}/{worker.max_batch}",
        f"{worker.kv_usage:.0%}",
        f"{worker.tokens_per_second:,.0f}",
    )
