import json
import os
import shlex
import signal
import socket
import sys

import httpx
import psutil
import pytest

from harness.waiting import wait_for, wait_for_equal
from tests.ops.serving import is_ready, serving, wait_until_gone
from tests.support.checkpoints import make_checkpoint
from tokenmill_ops.bench.client import Target
from tokenmill_ops.bench.load import run_benchmark
from tokenmill_ops.bench.workload import Clients, Workload

ENDLESS = 90_000

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's process controls")


def submit(url, max_tokens, model="small"):
    body = {"model": model, "prompt": "Hi", "max_tokens": max_tokens, "ignore_eos": True}
    response = httpx.post(f"{url}/v1/jobs", json={"url": "/v1/completions", "body": body})
    assert response.status_code == 202
    return response.json()["id"]


def read_job(url, job_id, wait=0):
    return httpx.get(f"{url}/v1/jobs/{job_id}", params={"wait": wait}, timeout=None).json()


def count_output_tokens(url, job_id):
    job = wait_for(lambda: (job := read_job(url, job_id, wait=30))["result"] and job)
    assert job["status"] == "completed"
    return job["result"]["usage"]["completion_tokens"]


def registered_workers(url):
    return httpx.get(f"{url}/v1/fleet").json()["workers"]


def failure_of(folder, *flags):
    """The last line of a `serve` that must fail, with no traceback and that line only once."""
    with serving(folder, *flags) as fleet:
        assert fleet.process.wait() == 1
    *earlier, line = fleet.output.splitlines()
    assert line.startswith("tokenmill: error: ")
    assert not any("Traceback" in each or "error" in each.lower() for each in earlier)
    return line


def test_the_request_to_paste_streams_a_reply(fleet):
    words = shlex.split(fleet.wait_for_output(r"(curl .*)\\\n(.*)\n").expand(r"\1\2"))
    with httpx.stream("POST", words[2], json=json.loads(words[-1]), timeout=None) as response:
        chunks = (json.loads(line[5:]) for line in response.iter_lines() if line[:5] == "data:")
        assert any(chunk["choices"][0]["delta"].get("content") for chunk in chunks)


async def test_the_benchmark_gets_exact_lengths_and_no_cache_hit(fleet):
    workload = Workload(prompt_tokens=40, output_tokens=3, logprobs=2)
    report = await run_benchmark(Target(fleet.url), workload, [Clients(2, 3)], warm_up=1, seed=0)
    (run,) = report.runs
    assert (run.failed, run.prompt_tokens, run.cached_tokens, run.output_tokens) == (0, 120, 0, 9)


def test_a_job_outlives_a_killed_store_and_front_end(fleet):
    job_id = submit(fleet.url, 8)
    killed = set(fleet.children()) - set(fleet.children("worker"))
    assert len(killed) == 3
    for process in killed:
        process.kill()
    wait_until_gone(killed)
    wait_for(lambda: is_ready(fleet.url), "the new front end")
    assert count_output_tokens(fleet.url, job_id) == 8


def test_a_data_directory_in_use_is_refused(fleet, fleet_folder, tmp_path, model_flag):
    line = failure_of(tmp_path, model_flag, f"--data-dir={fleet_folder / 'my data'}")
    assert "another `tokenmill serve` is using" in line


def test_a_given_store_is_used_and_stays_out_of_command_lines(store_url, tmp_path, real_model_flag):
    with serving(tmp_path, real_model_flag, "--workers=0", f"--redis-url={store_url}") as second:
        assert count_output_tokens(second.url, submit(second.url, 2)) == 2
        (front_end,) = second.children("api")
        assert "store.sock" not in " ".join(front_end.cmdline())


def test_a_burst_goes_from_zero_to_two_workers_and_back(tmp_path, model_flag):
    flags = ("--workers=0:2", "--idle-seconds=1", "--max-batch=2")
    with serving(tmp_path, model_flag, *flags) as fleet:
        url = fleet.url
        assert fleet.children("worker") == []
        job_ids = [submit(url, 200) for _ in range(12)]
        wait_for_equal(lambda: len(registered_workers(url)), 2, "two workers")
        workers = fleet.children("worker")
        assert [count_output_tokens(url, job_id) for job_id in job_ids] == [200] * 12
        wait_until_gone(workers)
        assert (len(workers), fleet.children("worker"), registered_workers(url)) == (2, [], [])
        assert fleet.output.count("started worker") == 2


@linux_only
@pytest.mark.skipif(psutil.cpu_count() < 2, reason="needs two cores")
def test_a_lone_worker_has_every_core_until_a_second_starts(tmp_path, model_flag):
    cores = os.sched_getaffinity(0)
    with serving(tmp_path, model_flag, "--workers=0:2", "--max-batch=1", "--device=cpu") as fleet:
        submit(fleet.url, ENDLESS)
        (first,) = wait_for(lambda: fleet.children("worker"))
        assert set(first.cpu_affinity()) == cores
        submit(fleet.url, ENDLESS)
        (second,) = wait_for(lambda: set(fleet.children("worker")) - {first})
        wait_for_equal(
            lambda: set(second.cpu_affinity()) ^ set(first.cpu_affinity()),
            cores,
            "each core to have one worker",
        )


def test_a_model_that_cannot_start_on_demand_leaves_the_others_serving(tmp_path, model_flag):
    broken = make_checkpoint(tmp_path / "broken")
    (broken / "model.safetensors").write_text("nonsense")
    with serving(tmp_path, model_flag, f"--model=broken={broken}", "--workers=0:1") as fleet:
        submit(fleet.url, 2, model="broken")
        fleet.wait_for_output(r"restarting .*safetensors")
        assert count_output_tokens(fleet.url, submit(fleet.url, 2)) == 2


def test_ctrl_c_hands_jobs_back_and_leaves_nothing(tmp_path, model_flag):
    with serving(tmp_path, model_flag, "--lease-seconds=600", "--kv-cache-tokens=100000") as fleet:
        job_id = submit(fleet.url, ENDLESS)
        wait_for_equal(lambda: read_job(fleet.url, job_id)["status"], "in_progress", "the job")
        children = fleet.children()
        os.killpg(fleet.process.pid, signal.SIGINT)
        assert fleet.process.wait() == 0
        assert (len(children), [child for child in children if child.is_running()]) == (4, [])
        assert "Traceback" not in fleet.output
    with serving(tmp_path, model_flag, "--workers=0") as fleet:
        (queue,) = [q for q in httpx.get(f"{fleet.url}/v1/fleet").json()["queues"] if q["waiting"]]
        assert queue["waiting"] == 1


@linux_only
def test_a_killed_supervisor_leaves_nothing(tmp_path, model_flag):
    with serving(tmp_path, model_flag) as fleet:
        fleet.wait_for_output(r"loading small on the")
        children = fleet.children()
        fleet.process.kill()
        assert len(children) == 4
        wait_until_gone(children)


def test_a_busy_port_is_refused_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        line = failure_of(tmp_path, f"--port={port}", "--model=no/such-model")
    assert line.endswith(f"port {port}: Address already in use")


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--model=no/such-model", "model 'no/such-model' is not a folder"),
        ("--model=small=other", "two models are named 'small'"),
        ("--redis-url=unix://{folder}/absent.sock", "cannot reach Redis"),
        ("--redis-url=localhost", "redis://"),
        ("--logits-processor=absent", "absent"),
    ],
)
def test_a_fleet_that_cannot_start_says_why_in_one_line(tmp_path, model_flag, flag, cause):
    assert cause in failure_of(tmp_path, model_flag, flag.format(folder=tmp_path))


def test_a_damaged_store_says_why(tmp_path, model_flag):
    folder = tmp_path / "my data" / "store" / "appendonlydir"
    folder.mkdir(parents=True)
    (folder / "appendonly.aof.manifest").write_text("nonsense\n")
    assert "manifest" in failure_of(tmp_path, model_flag)
