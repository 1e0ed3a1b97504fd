"""Processes of release 1, run from git's history, as members of a fleet."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

from harness.fleet import Api, Fleet, Worker
from tokenmill.settings import ApiSettings, WorkerSettings

RELEASE = "ccd920c"

_ROOT = Path(__file__).parents[1]


def unpack_release(folder: Path) -> bool:
    """False if this checkout does not have its commit."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=_ROOT, capture_output=True)
    if not archive.returncode:
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return not archive.returncode


def run_python(folder: Path, *words: str) -> NoReturn:
    """Becomes an interpreter that imports tokenmill from the source tree in `folder`."""
    os.chdir(folder)
    paths = os.pathsep.join(str(folder / name) for name in ("shared", "api", "worker", "ops"))
    os.execve(sys.executable, [sys.executable, *words], os.environ | {"PYTHONPATH": paths})


class Release:
    def __init__(self, folder: Path, fleet: Fleet) -> None:
        self._folder, self._fleet = folder, fleet

    def start_api(self, **settings: Any) -> Api:
        with patch("harness.fleet.run_api", partial(_run_api, self._folder)):
            api = self._fleet.start_api(**settings)
        assert "/v1/messages" not in api.http.get("/openapi.json").json()["paths"]
        return api

    def start_worker(self, **settings: Any) -> Worker:
        with patch("harness.fleet.run_worker", partial(_run_worker, self._folder)):
            worker = self._fleet.join_worker(**settings)
        assert self._fleet.live_workers()[worker.pid].get("abilities") is None
        return worker


def _call(folder: Path, call: str) -> NoReturn:
    imports = "from tests.support.processes import *; from tokenmill.settings import *"
    run_python(folder, "-c", f"{imports}; {call}")


def _run_api(folder: Path, settings: ApiSettings) -> NoReturn:
    given = settings.model_dump(mode="json", exclude_unset=True)
    _call(folder, f"run_api(ApiSettings(**{given}))")


def _run_worker(
    folder: Path, settings: WorkerSettings, step_seconds: float, *_: object
) -> NoReturn:
    given = settings.model_dump(mode="json", exclude_unset=True)
    _call(folder, f"run_worker(WorkerSettings(**{given}), {step_seconds})")
