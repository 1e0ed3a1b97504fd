"""Each program in examples/, and the README's, as a process against a fleet on the real model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from harness import EMBEDDER, MODEL, RERANKER
from harness.waiting import PATIENCE_SECONDS
from tests.api.batches.rig import start_chores
from tests.ops.serving import serving
from tokenmill.catalog import open_model
from tokenmill.settings import ApiSettings

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
KEY = "sk-examples"
WATER_MILL = "In one sentence, what is a water mill?"


@pytest.fixture(scope="module")
def api(real):
    """A front end that asks for a key, and chores. The shared fleet has them for this module."""
    chores = start_chores(real, wait=False)
    api = real.start_api(api_keys=[f"examples:{KEY}"])
    real.apis.remove(api)  # so that the fleet's own front end stays its newest
    yield api
    api.http.close()
    api.kill()
    chores.kill()


def run_python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"no_proxy": "127.0.0.1"} | variables,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE_SECONDS,
    )
    assert done.returncode == 0, done.stderr
    return done


def run_example(name, api):
    return run_python(EXAMPLES / f"{name}.py", OPENAI_BASE_URL=f"{api.url}/v1", OPENAI_API_KEY=KEY)


def whole_reply(api, question, **options):
    messages = [{"role": "user", "content": question}]
    return api.client(api_key=KEY).chat.completions.create(
        model=MODEL, messages=messages, temperature=0, **options
    )


def test_every_example_is_tested_and_listed():
    listing = (EXAMPLES / "README.md").read_text()
    for path in EXAMPLES.glob("*.py"):
        assert any(name.startswith(f"test_{path.stem}_") for name in globals()), path.name
        assert f"({path.name})" in listing


def test_stream_prints_the_reply_and_its_usage(api):
    reply = whole_reply(api, WATER_MILL, max_completion_tokens=100)
    usage = f"{reply.usage.prompt_tokens} tokens in, {reply.usage.completion_tokens} out"
    assert run_example("stream", api).stdout == f"{reply.choices[0].message.content}\n{usage}\n"


def test_submit_and_poll_prints_the_result_of_its_job(api):
    submitted, _, answer = run_example("submit_and_poll", api).stdout.partition("\n")
    job_id = submitted.removeprefix("Submitted ")
    job = api.http.get(f"/v1/jobs/{job_id}", headers={"Authorization": f"Bearer {KEY}"}).json()
    assert answer == job["result"]["choices"][0]["message"]["content"] + "\n"
    assert "Paris" in answer


def test_resume_prints_what_an_unbroken_reply_holds(api):
    reply = whole_reply(api, WATER_MILL, max_completion_tokens=100)
    assert reply.usage.completion_tokens > 15, "the drop must come well before the end"
    done = run_example("resume", api)
    assert done.stderr == "[connection lost after 5 events: dropped on purpose]\n"
    assert done.stdout == reply.choices[0].message.content + "\n"


def test_json_schema_prints_a_record_that_fits(api):
    record = r"Order\(customer='.{1,40}', grain='(wheat|rye|barley)', sacks=\d{1,4}\)\n"
    assert re.fullmatch(record, run_example("json_schema", api).stdout)


def test_batch_prints_an_answer_for_each_row_in_order(api):
    done = run_example("batch", api)
    answers = r"France: .*Paris.*\nJapan: .*Tokyo.*\nEgypt: .*Cairo.*\n"
    assert re.fullmatch(answers, done.stdout, re.DOTALL), done.stdout
    assert done.stderr == ""


@pytest.mark.slow
def test_retrieval_finds_the_passage_on_a_server_that_starts_its_workers_for_it(tmp_path):
    names = EMBEDDER, RERANKER, MODEL
    for name in names:
        open_model(name, weights=True)
    with serving(tmp_path, "--workers=0:1", *(f"--model={name}" for name in names)) as server:
        curl = server.wait_for_output(r"curl -N (\S+).*\n +-d '(.*)'\n")
        fleet_url = f"{server.url}/v1/fleet"
        assert httpx.get(fleet_url).json()["workers"] == []
        done = run_python(EXAMPLES / "retrieval.py", OPENAI_BASE_URL=f"{server.url}/v1")
        assert done.stdout.startswith("In a water mill, the river drives a wheel")
        assert {it["model"] for it in httpx.get(fleet_url).json()["workers"]} == set(names[:2])
        assert len(httpx.post(curl[1], content=curl[2]).json()["data"][0]["embedding"]) == 384


def test_the_readmes_example_prints_the_greedy_reply_of_the_default_server(real):
    [program] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    defaults = ApiSettings()
    address, [model] = f"http://{defaults.host}:{defaults.port}", defaults.model
    assert address in program and model in program
    printed = run_python("-c", program.replace(address, real.api.url).replace(model, MODEL)).stdout
    [question] = re.findall(r'question = "(.*)"', program)
    [choice] = whole_reply(real.api, question).choices
    assert (printed, "stop") == (choice.message.content, choice.finish_reason)
