import sys

import pytest

from tokenmill_ops.supervisor import plan
from tokenmill_ops.supervisor.settings import ServeSettings


@pytest.fixture
def make_plan(monkeypatch):
    """Plans for a machine with eight cores and the given GPUs."""

    def make(gpus=(), **flags):
        monkeypatch.setattr(plan, "find_gpus", lambda: list(gpus))
        monkeypatch.setattr(plan, "find_cores", lambda: list(range(8)))
        return plan.make_plan(ServeSettings(**flags), {}, 8000, None)

    return make


def by_worker(planned, variable):
    return [service.variables.get(variable) for pool in planned.pools for service in pool.services]


def test_each_worker_of_each_model_has_its_own_metrics_port(make_plan):
    planned = make_plan(model=["a", "b"], workers="0:2", metrics_port=9100)
    assert by_worker(planned, "TOKENMILL_METRICS_PORT") == ["9100", "9101", "9102", "9103"]
    assert by_worker(make_plan(workers="2", metrics_port=0), "TOKENMILL_METRICS_PORT") == ["0", "0"]


def test_a_worker_has_its_time_to_finish_before_the_usual_grace(make_plan):
    (pool,) = make_plan(workers="0:2", finish_seconds=100).pools
    assert [service.grace_seconds for service in pool.services] == [130, 130]


def test_workers_that_share_a_gpu_share_its_memory(make_plan):
    planned = make_plan(gpus="xy", workers="1:3")
    assert by_worker(planned, "CUDA_VISIBLE_DEVICES") == ["x", "y", "x"]
    assert by_worker(planned, "TOKENMILL_GPU_MEMORY_UTILIZATION") == ["0.45", "0.9", "0.45"]
    assert not planned.cores


def test_the_cpu_can_be_chosen_beside_a_gpu(make_plan):
    planned = make_plan(gpus="xy", device="cpu")
    assert (by_worker(planned, "CUDA_VISIBLE_DEVICES"), len(planned.cores)) == ([None], 8)


@pytest.mark.parametrize(
    ("platform", "flags", "threads"),
    [
        ("linux", {"workers": "0:3"}, ["8", "4", "3"]),
        ("linux", {"workers": "1:2", "model": ["a", "b"]}, ["4", "3", "4", "3"]),
        ("linux", {"workers": "0:2", "threads": 5}, [None, None]),
        ("darwin", {"workers": "0:2"}, ["4", "4"]),
    ],
)
def test_threads_follow_a_workers_share(make_plan, monkeypatch, platform, flags, threads):
    monkeypatch.setattr(sys, "platform", platform)
    assert by_worker(make_plan(**flags), "TOKENMILL_THREADS") == threads


@pytest.mark.parametrize(
    ("host", "url"),
    [("0.0.0.0", "http://127.0.0.1:8000"), ("::", "http://[::1]:8000"), ("a.b", "http://a.b:8000")],
)
def test_the_url_can_be_pasted(make_plan, host, url):
    assert make_plan(host=host).url == url
