"""When a worker counts itself sick."""

import pytest

from tokenmill.events import Ended
from tokenmill.jobs import Status
from tokenmill_worker.serving.compute_thread import EngineLoop
from tokenmill_worker.serving.health import Health, may_be_the_workers

FAULT, COMPLETED = Ended(Status.FAILED, "model_error", "It broke."), Ended(Status.COMPLETED)


@pytest.fixture
def health():
    return Health(EngineLoop(engine=None), lambda _: None)


def meet_fault(health, job_id):
    health.on_fault(job_id, FAULT)
    assert health.is_in_doubt and health.probe
    health.on_probe_ended(COMPLETED)


def test_a_fault_of_the_request_is_not_the_workers():
    assert may_be_the_workers(FAULT)
    assert not may_be_the_workers(Ended(Status.FAILED, "no_token_allowed"))


def test_requests_that_fail_everywhere_make_no_worker_sick(health):
    for number in range(100):
        meet_fault(health, f"job {number}")
    assert not (health.sickness or health.is_in_doubt)


def test_it_is_sick_at_the_third_failed_probe_in_a_row(health):
    for ending in (FAULT, FAULT, COMPLETED, FAULT, FAULT):
        health.on_probe_ended(ending)
    assert health.is_in_doubt and not health.sickness
    health.on_probe_ended(FAULT)
    assert "It broke. (model_error)" in health.sickness


@pytest.mark.parametrize("completes_one", [False, True])
def test_it_is_sick_if_others_complete_three_jobs_in_a_row_that_it_failed(health, completes_one):
    for job_id in "abc":
        meet_fault(health, job_id)
        health.on_completed_elsewhere(job_id)
        health.on_completed_elsewhere(job_id)
        if completes_one and job_id == "b":
            health.on_completed()
    assert bool(health.sickness) != completes_one
