"""Conversations find their cache, and the store is written only as often as someone listens."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness import MODEL
from harness.fleet import read_events
from tests.worker.attached.rig import Server
from tokenmill.broker.keys import Kind, pool_key


def converse(fleet, number, turns=4, **options):
    """For each turn: its prompt's tokens, those that were cached, and its worker."""
    messages, found = [], []
    for turn in range(turns):
        text = f"Question {turn} of talk {number}. " + f"Mill {number} runs on. " * 12
        messages.append({"role": "user", "content": text})
        create = fleet.client().chat.completions.with_raw_response.create
        raw = create(model=MODEL, messages=messages, max_tokens=6, **options)
        usage, worker = raw.parse().usage, fleet.job(raw.headers["x-job-id"])["worker"]
        found.append((usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, worker))
        messages.append({"role": "assistant", "content": raw.parse().choices[0].message.content})
    return found


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 3])
def test_conversations_on_three_workers_find_their_earlier_turns(fleet, shards):
    fleet.start_api(shards=shards)
    for _ in range(3):
        fleet.join_worker(step_seconds=0.005)
    with ThreadPoolExecutor(6) as threads:
        talks = list(threads.map(lambda number: converse(fleet, number, turns=5), range(18)))
    earlier = sum(prompt for talk in talks for prompt, *_ in talk[:-1])
    assert sum(cached for talk in talks for _, cached, _ in talk[1:]) >= 0.85 * earlier
    assert len({worker for talk in talks for *_, worker in talk}) > 1


def test_a_cache_key_leads_to_one_attached_worker_whatever_the_prompt(fleet, card):
    fleet.start_api()
    with ExitStack() as stack:
        for _ in range(2):
            fleet.join_worker(**stack.enter_context(Server(card)).settings)
        for key in "abc":
            asked = ({"prompt": [number], "prompt_cache_key": key} for number in range(500, 504))
            assert len({fleet.finish(fleet.submit(body))["worker"] for body in asked}) == 1


def entries(fleet, job_id):
    return fleet.store.client.xlen(pool_key(fleet.pool, Kind.LOG, job_id))


def test_a_job_is_written_token_by_token_only_while_a_stream_listens(fleet):
    fleet.start_api()
    fleet.start_worker(step_seconds=0.03)
    body = {"prompt": "On", "max_tokens": 60, "seed": 1, "return_token_ids": True}
    polled, joined = fleet.submit(body), fleet.submit(body)
    fleet.wait_for_tokens(joined)
    with fleet.http.stream("GET", f"/v1/jobs/{joined}/events") as response:
        live = list(read_events(response))
    assert fleet.finish(polled)["status"] == "completed"
    assert 3 * entries(fleet, polled) < entries(fleet, joined)
    with fleet.http.stream("GET", f"/v1/jobs/{polled}/events") as response:
        replayed = list(read_events(response))
    assert [(id_, it["choices"]) for id_, it in live[:-1]] == [
        (id_, it["choices"]) for id_, it in replayed[:-1]
    ]


@pytest.mark.slow
def test_a_scoring_job_with_a_large_log_changes_worker_and_nobody_waits(fleet):
    fleet.start_api()
    first = fleet.start_worker(step_seconds=0.02, max_step_tokens=200, max_batch=2)
    prompts = [list(range(1000 + number, 1200 + number)) for number in range(120)]
    job_id = fleet.submit({"prompt": prompts, "max_tokens": 1, "prompt_logprobs": 20})
    fleet.wait_for_tokens(job_id, 80)
    first.terminate()
    first.wait()
    fleet.store.client.config_resetstat()
    with fleet.store.client.monitor() as monitor:
        fleet.start_worker(max_step_tokens=200)
        fleet.wait_for_tokens(job_id, 120)
        fleet.store.client.echo("done")
        reads = [0]
        while (command := monitor.next_command()["command"]) != "ECHO done":
            if command.startswith("EVAL"):
                reads.append(0)
            elif command.startswith("XRANGE") and ":log:" in command:
                reads[-1] += int(command.split()[-1])
    assert max(reads) < 40 and sum(map(bool, reads)) > 20
    choices = fleet.finish(job_id)["result"]["choices"]
    assert [len(choice["prompt_logprobs"]) for choice in choices] == [200] * 120
