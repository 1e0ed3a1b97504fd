import logging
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


@pytest.mark.parametrize(
    ("gpus", "models", "workers", "placed", "shares"),
    [
        ("x", "a", "0:4", ["x"], [0.9]),
        ("xy", "a", "1:3", ["xy"], [0.9, 0.9]),
        ("xyz", "a", "0:2", ["xy"], [0.9, 0.9]),
        ("xy", "a", "3", ["xyx"], [0.45, 0.9, 0.45]),
        ("x", "a", "2:4", ["xx"], [0.45, 0.45]),
        ("xyz", "ab", "0:4", ["xy", "z"], [0.9, 0.9, 0.9]),
        ("xyz", "ab", "2:4", ["xy", "zx"], [0.45, 0.9, 0.9, 0.45]),
        ("xy", "abc", "0:4", ["x", "y", "x"], [0.45, 0.9, 0.45]),
        ("x", "a", "0", [""], []),
    ],
)
def test_a_worker_has_a_whole_gpu_unless_the_flags_need_it_shared(
    make_plan, gpus, models, workers, placed, shares
):
    planned = make_plan(gpus=gpus, model=list(models), workers=workers)
    assert by_worker(planned, "CUDA_VISIBLE_DEVICES") == list("".join(placed))
    assert by_worker(planned, "TOKENMILL_GPU_MEMORY_UTILIZATION") == list(map(str, shares))
    assert [pool.policy.max_workers for pool in planned.pools] == list(map(len, placed))
    assert not planned.cores


@pytest.mark.parametrize(
    ("gpus", "models", "said"),
    [
        ("x", "a", "--workers 0:4 stops at 1 for a, because there is only 1 GPU"),
        ("xyz", "ab", "stops at 2 for a and 1 for b, because there are only 3 GPUs"),
    ],
)
def test_it_says_why_the_maximum_is_lower_and_how_to_share(make_plan, caplog, gpus, models, said):
    make_plan(gpus=gpus, model=list(models), workers="0:4")
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert said in record.message and record.message.endswith("--workers 4")


@pytest.mark.parametrize(("gpus", "workers"), [("xy", "0:2"), ("x", "4"), ("x", "0"), ("", "0:16")])
def test_a_maximum_that_is_met_brings_no_warning(make_plan, caplog, gpus, workers):
    caplog.set_level(logging.WARNING)
    make_plan(gpus=gpus, workers=workers)
    assert not caplog.records


def test_it_says_which_gpus_are_shared(make_plan, caplog):
    caplog.set_level(logging.INFO)
    make_plan(gpus="xy", workers="3")
    assert caplog.messages == ["2 workers share GPU x, so each may fill 45% of its memory"]


@pytest.mark.parametrize(
    ("gpus", "ports"), [("xyz", [9100, 9101, 9103]), ("", [9100, 9101, 9102, 9103, 9104, 9105])]
)
def test_a_worker_that_has_no_gpu_needs_no_port_and_moves_no_other(make_plan, gpus, ports):
    flags = {"model": ["a", "b"], "workers": "0:3", "metrics_port": 9100}
    assert by_worker(make_plan(gpus, **flags), "TOKENMILL_METRICS_PORT") == list(map(str, ports))
    assert plan.metrics_ports_to_open(ServeSettings(**flags)) == ports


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
