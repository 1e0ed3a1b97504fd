"""A costly grammar or plugin beside other jobs, on a real worker."""

from pathlib import Path

import pytest

from harness.waiting import wait_for

PLUGINS = ["tests.support.plugins:costly"]
PLAIN = {"prompt": "On and on", "max_tokens": 50, "seed": 1}
AMBIGUOUS = {"structured_outputs": {"grammar": "start: e\ne: e e | /[a-z ]/"}}


@pytest.fixture
def worker(fleet):
    fleet.start_api(logits_processor=PLUGINS)
    return fleet.start_worker(logits_processor=PLUGINS, step_seconds=0.002)


def costly(**arguments):
    return PLAIN | {"logits_processor_args": {"costly": arguments}}


def text_of(fleet, body):
    reply = fleet.http.post("/v1/completions", json=body).raise_for_status()
    return reply.json()["choices"][0]["text"]


def num_tokens(fleet, job_id):
    return fleet.job(job_id)["progress"]["generated_tokens"]


def test_other_jobs_finish_while_a_plugin_is_held(fleet, worker, tmp_path):
    expected = [text_of(fleet, body) for body in (PLAIN, costly())]
    gate = tmp_path / "gate"
    held = fleet.submit(costly(gate=str(gate), after=5))
    wait_for(Path(f"{gate}.reached").exists, "the plugin")
    assert [text_of(fleet, body) for body in (PLAIN, costly())] == expected
    fleet.wait_for_tokens(held, 5)  # nobody listens, so they are stored at a heartbeat
    assert num_tokens(fleet, held) == 5
    gate.touch()
    job = fleet.finish(held)
    assert (job["result"]["choices"][0]["text"], job["attempts"]) == (expected[1], 1)


def test_a_stream_does_not_keep_step_with_an_ambiguous_grammar(fleet, worker):
    slow = fleet.submit(PLAIN | AMBIGUOUS | {"max_tokens": 200, "min_tokens": 200})
    fleet.wait_for_tokens(slow, 20)
    text_of(fleet, PLAIN | {"max_tokens": 200})
    assert fleet.job(slow)["status"] == "in_progress"


@pytest.mark.parametrize("spins", [False, True])
def test_a_worker_with_a_hung_plugin_stops_and_hands_the_job_on(fleet, worker, tmp_path, spins):
    expected = text_of(fleet, costly())
    gate = tmp_path / "gate"
    hung = fleet.submit(costly(gate=str(gate), after=5, spins_at_gate=spins))
    wait_for(Path(f"{gate}.reached").exists, "the plugin")
    worker.terminate()
    assert worker.wait(30) == 0
    gate.touch()
    fleet.start_worker(logits_processor=PLUGINS)
    assert fleet.finish(hung)["result"]["choices"][0]["text"] == expected
