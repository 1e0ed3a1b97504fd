"""Processes of release 1, run from git's history, in one fleet with today's."""

import pytest

from harness import MODEL
from harness.release import RELEASE, Release, unpack_release

PLUGINS = {"logits_processor": ["dry"]}
PLAIN = {"prompt": "On", "max_tokens": 20, "seed": 1, "logprobs": 1}
DRY = PLAIN | {"logits_processor_args": {"dry": {"multiplier": 2.0, "allowed_length": 1}}}
LONG = PLAIN | {"prompt": list(range(1000, 4000))}


@pytest.fixture(scope="module")
def source(pytestconfig):
    """Kept between runs, and with it the kernels that the release compiles."""
    if not unpack_release(folder := pytestconfig.cache.mkdir(RELEASE)):
        pytest.skip(f"this checkout has no commit {RELEASE}")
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
    fleet.start_api(**PLUGINS, admin_keys=["root"])
    dry, plain = fleet.submit(DRY), fleet.submit(PLAIN)
    old = release.start_worker()
    by_the_release = choices(fleet, plain)
    assert (fleet.job(dry)["status"], fleet.job(dry)["attempts"]) == ("queued", 0)
    admin, worker_id = {"x-api-key": "root"}, fleet.job(plain)["worker"]
    refusal = fleet.http.post(f"/v1/admin/workers/{worker_id}/drain", headers=admin)
    assert refusal.json()["error"]["code"] == "worker_too_old"

    old.terminate()
    old.wait()
    fleet.start_worker(**PLUGINS)
    assert choices(fleet, dry) != by_the_release == choices(fleet, fleet.submit(PLAIN))


def test_a_front_end_of_the_release_refuses_a_log_that_it_would_misread(fleet, release):
    old_api = release.start_api()
    fleet.start_api()
    fleet.start_worker()
    choices(fleet, job_id := fleet.submit(PLAIN))
    assert old_api.http.get(f"/v1/jobs/{job_id}").status_code == 503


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
