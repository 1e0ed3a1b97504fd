"""Attached workers in a fleet, on a stand-in for vLLM. tests/engines has the real engines."""

import shlex
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from harness import MODEL
from harness.stand_ins.options import Flaw
from harness.waiting import wait_for
from tests.ops.serving import TOKENMILL, environment, serving, wait_until_gone
from tests.worker.attached.rig import Server

PROMPT = list(range(500, 520))
LONG = {"prompt": PROMPT, "temperature": 0, "max_tokens": 200, "return_token_ids": True}


@pytest.fixture
def engine(card):
    with Server(card, token_seconds=0.005) as server:
        yield server


def stand_in_command(card, *flags):
    words = [sys.executable, "-m", "harness.stand_ins", "vllm", f"--model={card.folder}", *flags]
    return shlex.join([*words, "--port={port}"])


def assert_whole(fleet, engine, job_id):
    job = fleet.finish(job_id)
    assert job["status"] == "completed" and job["attempts"] > 1
    assert job["result"]["choices"][0]["token_ids"] == engine.stand_in.model.greedy(PROMPT, 200)


def test_a_worker_waits_out_its_engines_restart_and_freeze(fleet, engine):
    fleet.start_api()
    worker = fleet.join_worker(**engine.settings, lease_seconds=1)
    fleet.wait_for_tokens(job_id := fleet.submit(LONG), 5)
    engine.kill()
    fleet.wait_for_status(job_id, "queued")
    assert not fleet.live_workers()
    engine.start()
    fleet.wait_for_tokens(job_id, fleet.job(job_id)["progress"]["generated_tokens"] + 5)
    with engine.frozen():
        fleet.wait_for_status(job_id, "queued")
    assert_whole(fleet, engine, job_id)
    assert worker.metric("tokenmill_kv_cache_usage_perc") == 0

    engine.kill()
    wait_for(lambda: worker.log.count("waiting for vllm") > 1, "the worker to wait")
    worker.terminate()
    assert worker.wait() is not None and "Traceback" not in worker.log


def test_a_job_that_keeps_killing_engines_fails(fleet, engine):
    fleet.start_api(max_attempts=2)
    fleet.join_worker(**engine.settings)
    engine.kill()
    job_id = fleet.submit(LONG)
    while fleet.job(job_id)["status"] != "failed":
        engine.start(token_seconds=0.2)
        wait_for(lambda: any(each["prompt"] == PROMPT for each in engine.stand_in.bodies), "it")
        engine.kill()
        wait_for(lambda: not fleet.live_workers(), "the worker to leave")
    assert fleet.job(job_id)["error"]["code"] == "attempts_exhausted"


def test_a_worker_refuses_an_engine_that_breaks_the_contract(fleet, engine):
    engine.stand_in.flaws.add(Flaw.DROPS_SPLIT_IDS)
    worker = fleet.start_worker(**engine.settings, wait=False)
    assert worker.wait() == 1 and "fails the check of its split characters: it sent" in worker.log


def test_what_no_worker_can_honour_gets_a_400(fleet, card):
    def post(api, **fields):
        return api.http.post("/v1/completions", json={"prompt": "a b", "max_tokens": 2} | fields)

    def ask(api, **fields):
        reply = post(api, **fields)
        return reply.json().get("error") or reply.status_code

    unaware, told = fleet.start_api(), fleet.start_api(engine="trtllm")
    assert ask(told, logprobs=1)["param"] == "logprobs"
    with Server(card, "trtllm") as engine:
        client = unaware.client().with_streaming_response
        with client.completions.create(model=MODEL, prompt="a", logprobs=1, stream=True) as early:
            fleet.join_worker(**engine.settings)
            assert "cannot be honoured by trtllm" in early.text()
        wait_for(lambda: "x-job-id" not in post(unaware, logprobs=1).headers, "a refusal at once")
        for name, value in {"logprobs": 0, "prompt_logprobs": 0, "cache_salt": "s"}.items():
            error = ask(unaware, **{name: value})
            assert (error["param"], error["code"]) == (name, "unsupported_parameter")
            assert name in error["message"] and "trtllm" in error["message"]
        assert ask(unaware) == 200

        fleet.join_worker(max_batch=1)  # the attached worker has more room, and is woken first
        wait_for(lambda: ask(told, logprobs=1) == 200, "the built-in worker to take it")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_engine_never_outlives_its_worker(fleet, card, number):
    """The engine's first process has a child that ignores SIGTERM."""
    script = f"(trap '' TERM; sleep 999) & exec {stand_in_command(card)}"
    command = shlex.join(["sh", "-c", script])
    worker = fleet.start_worker(engine="vllm", engine_command=command)
    processes = psutil.Process(worker.pid).children(recursive=True)
    assert len(processes) >= 3
    psutil.Process(worker.pid).send_signal(number)
    wait_until_gone(processes)


def test_a_worker_without_torch_or_weights_shows_its_engines_end(fleet, card, tmp_path):
    (folder := tmp_path / "no weights").mkdir()
    for path in card.folder.glob("*.json"):
        (folder / path.name).symlink_to(path)
    script = f"echo key: sesame; exec {stand_in_command(card, '--api-key=sesame')}"
    command = shlex.join(["sh", "-c", script])
    flags = [f"--model={MODEL}={folder}", f"--redis-url={fleet.redis_url}", "--log-level=debug"]
    with subprocess.Popen(
        [*TOKENMILL, "worker", "--engine=vllm", f"--engine-command={command}", *flags],
        env=environment(TOKENMILL_ENGINE_API_KEY="sesame"),
        stderr=subprocess.PIPE,
        text=True,
    ) as worker:
        try:
            fleet.start_api()
            assert fleet.finish(fleet.submit(LONG | {"max_tokens": 3}))["status"] == "completed"
            process = psutil.Process(worker.pid)
            assert not [each.path for each in process.memory_maps() if "torch" in each.path]
            engine = process.children(recursive=True)[-1]
            assert not [name for name in engine.environ() if name.startswith("TOKENMILL_")]
            engine.kill()
            log = worker.communicate(timeout=60)[1]
        finally:
            worker.kill()
    assert worker.returncode == 1 and "the engine is lost: sh was ended by signal 9" in log
    assert "key: ***" in log and "sesame" not in log


def test_serve_scales_engines_from_zero(tmp_path, card):
    flags = ["--engine=vllm", f"--engine-command={stand_in_command(card)}", "--workers=0:1"]
    with serving(tmp_path, f"--model={card.folder}", "--idle-seconds=1", *flags) as serve:
        url = f"{serve.url}/v1/completions"
        assert not serve.children("worker")
        reply = httpx.post(url, json=LONG | {"max_tokens": 5}, timeout=90, trust_env=False)
        assert reply.json()["usage"]["completion_tokens"] == 5
        [worker] = serve.children("worker")
        wait_until_gone([worker, *worker.children(recursive=True)])
