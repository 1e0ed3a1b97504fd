"""Processes of release 1, run from git's history, in one fleet with today's."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from harness import MODEL

ROOT = Path(__file__).parents[2]
RELEASE = "ccd920c"
PLUGINS = {"logits_processor": ["dry"]}
PLAIN = {"prompt": "On", "max_tokens": 20, "seed": 1, "logprobs": 1}
DRY = PLAIN | {"logits_processor_args": {"dry": {"multiplier": 2.0, "allowed_length": 1}}}
LONG = PLAIN | {"prompt": list(range(1000, 4000))}


def run_in(folder, call):
    os.chdir(folder)
    paths = os.pathsep.join(str(folder / name) for name in ("shared", "api", "worker", "ops"))
    program = f"from tests.support.processes import *; from tokenmill.settings import *; {call}"
    os.execve(sys.executable, [sys.executable, "-c", program], os.environ | {"PYTHONPATH": paths})


def run_api(folder, settings):
    given = settings.model_dump(mode="json", exclude_unset=True)
    run_in(folder, f"run_api(ApiSettings(**{given}))")


def run_worker(folder, settings, step_seconds, *_):
    given = settings.model_dump(mode="json", exclude_unset=True)
    run_in(folder, f"run_worker(WorkerSettings(**{given}), {step_seconds})")


class Release:
    """Starts the release's processes as members of `fleet`."""

    def __init__(self, folder, fleet):
        self._folder, self._fleet = folder, fleet

    def start_api(self, **settings):
        with patch("harness.fleet.run_api", partial(run_api, self._folder)):
            api = self._fleet.start_api(**settings)
        assert "unserved" not in api.http.get("/v1/fleet").json()
        return api

    def start_worker(self, **settings):
        with patch("harness.fleet.run_worker", partial(run_worker, self._folder)):
            worker = self._fleet.join_worker(**settings)
        assert self._fleet.live_workers()[worker.pid]["abilities"] is None
        return worker


@pytest.fixture(scope="module")
def source(pytestconfig):
    """Kept between runs, and with it the kernels that the release compiles."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout has no commit {RELEASE}")
    folder = pytestconfig.cache.mkdir(RELEASE)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


@pytest.fixture
def release(source, fleet):
    return Release(source, fleet)


def choices(fleet, job_id):
    job = fleet.finish(job_id)
    assert job["status"] == "completed", job
    return job["result"]["choices"]


def test_new_workers_of_unequal_kinds_serve_a_front_end_of_the_release(fleet, release):
    old_api = release.start_api(**PLUGINS)
    job_ids = [fleet.submit(body) for body in (LONG, DRY, PLAIN)]
    fleet.start_worker(kv_cache_tokens=2048)
    choices(fleet, job_ids[2])
    assert [fleet.job(job_id)["status"] for job_id in job_ids[:2]] == ["queued"] * 2
    fleet.start_worker(**PLUGINS)
    served = [choices(fleet, job_id) for job_id in job_ids]
    streamed = old_api.client().completions.create(model=MODEL, **PLAIN, stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == served[2][0]["text"]

    fleet.start_api(**PLUGINS)
    assert served == [choices(fleet, fleet.submit(body)) for body in (LONG, DRY, PLAIN)]


def test_a_worker_of_the_release_runs_a_new_front_ends_job_or_leaves_it_alone(fleet, release):
    fleet.start_api(**PLUGINS)
    dry, plain = fleet.submit(DRY), fleet.submit(PLAIN)
    old = release.start_worker()
    by_the_release = choices(fleet, plain)
    assert (fleet.job(dry)["status"], fleet.job(dry)["attempts"]) == ("queued", 0)

    old.terminate()
    old.wait()
    fleet.start_worker(**PLUGINS)
    assert choices(fleet, dry) != by_the_release == choices(fleet, fleet.submit(PLAIN))


def test_a_job_moves_from_the_release_to_a_new_worker_and_back(fleet, release):
    fleet.start_api()
    first, body = release.start_worker(step_seconds=0.02), PLAIN | {"max_tokens": 600}
    job_id = fleet.submit(body)
    fleet.wait_for_tokens(job_id, 3)
    first.terminate()
    first.wait()
    logged = fleet.job(job_id)["progress"]["generated_tokens"]
    second = fleet.start_worker(step_seconds=0.02)
    fleet.wait_for_tokens(job_id, logged + 3)
    second.terminate()
    assert second.wait() == 0 and fleet.job(job_id)["status"] == "queued"
    release.start_worker()
    assert choices(fleet, job_id) == choices(fleet, fleet.submit(body))
