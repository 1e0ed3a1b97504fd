"""Front ends and workers as real processes, forked from one that has done the slow imports."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from tokenmill.catalog import ModelCard
from tokenmill.settings import ApiSettings, WorkerSettings

BROKEN = "the device has fallen off the bus"

_CONTEXT = multiprocessing.get_context("forkserver")


def preload(*modules: str) -> None:
    """Has the fork server import these too. Call it before the first process starts."""
    _CONTEXT.set_forkserver_preload(["__main__", "harness.preload", *modules])


preload()


class Process:
    """Runs `target(*arguments)`, with its output in a file."""

    def __init__(self, log_path: Path, target: Callable[..., object], *arguments: Any) -> None:
        self._log_path = log_path
        log_path.touch()
        self._process = _CONTEXT.Process(target=_run, args=(log_path, target, arguments))
        self._process.start()
        assert self._process.pid is not None
        self.pid = self._process.pid

    @property
    def log(self) -> str:
        return self._log_path.read_text()

    @property
    def is_alive(self) -> bool:
        return self._process.is_alive()

    def wait(self, seconds: float = 60) -> int | None:
        """Its exit status, or None if it is still running."""
        self._process.join(seconds)
        return self._process.exitcode

    def kill(self) -> None:
        self._process.kill()
        self.wait()

    def terminate(self) -> None:
        self._process.terminate()

    def freeze(self) -> None:
        os.kill(self.pid, signal.SIGSTOP)

    def thaw(self) -> None:
        os.kill(self.pid, signal.SIGCONT)


def _run(log_path: Path, target: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    with log_path.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    target(*arguments)


def run_api(settings: ApiSettings) -> None:
    from tokenmill_api.main import run

    run(settings)


def run_worker(
    settings: WorkerSettings, step_seconds: float | None, weights: int = 0, is_broken: bool = False
) -> None:
    """With `step_seconds` the forward pass is scripted and takes that long. None is the model.

    If it `is_broken`, every forward pass after the warm-up raises.
    """
    from harness.scripted import ScriptedModel
    from tokenmill_worker import main
    from tokenmill_worker.engine import build
    from tokenmill_worker.loading.loader import load_model

    models: list[Any] = []
    build_engine = build.build_engine

    def load(card: ModelCard, **options: Any) -> Any:
        if step_seconds is None:
            models.append(load_model(card, **options))
        else:
            blocks = (options["kv_cache_tokens"] or 65536) // 16
            models.append(
                ScriptedModel(card, num_blocks=blocks, step_seconds=step_seconds, weights=weights)
            )
        return models[0]

    def build_and_break(*arguments: Any) -> object:
        engine = build_engine(*arguments)
        type(models[0]).forward = _fall_off_the_bus
        return engine

    with patch.object(build, "build_engine", build_and_break if is_broken else build_engine):
        main.run(settings, load)


def _fall_off_the_bus(*_: object) -> NoReturn:
    raise RuntimeError(BROKEN)
