"""Fleets of today's source and of release 1's, to be measured in the same run."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import MODEL
from harness.fleet import Fleet
from harness.processes import Process
from harness.release import RELEASE, Release, run_python, unpack_release
from harness.waiting import wait_for
from tokenmill.catalog import open_model

_ROOT = Path(__file__).parents[1]


class Contender:
    def __init__(self, fleet: Fleet, source: Path) -> None:
        self.fleet = fleet
        self._source = source
        starter = fleet if source == _ROOT else Release(source, fleet)
        self.start_api, self.start_worker = starter.start_api, starter.start_worker

    def start_paced_workers(self, count: int, step_seconds: float, max_batch: int) -> None:
        fleet, program = self.fleet, str(_ROOT / "benchmarks/paced_worker.py")
        words = (program, fleet.model, fleet.redis_url, str(step_seconds), str(max_batch))
        for _ in range(count):
            fleet.others.append(Process(fleet.log_path("worker"), run_python, self._source, *words))
        wait_for(lambda: len(fleet.live_workers()) == count, "the workers")


@contextmanager
def contender(*, is_release: bool = False, redis_url: str | None = None) -> Iterator[Contender]:
    with tempfile.TemporaryDirectory() as name:
        (source := Path(name, RELEASE)).mkdir()
        if is_release and not unpack_release(source):
            raise RuntimeError(f"this checkout has no commit {RELEASE}")
        with Fleet(Path(name), open_model(MODEL), redis_url=redis_url) as fleet:
            yield Contender(fleet, source if is_release else _ROOT)
