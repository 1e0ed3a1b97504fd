"""Places, errors and the loss of the server."""

import time
from random import Random

import pytest

from harness.stand_ins.options import Flaw
from harness.waiting import wait_for, wait_for_equal
from tests.worker.attached.rig import AttachedRun, Server, attached_to, run_one
from tests.worker.engine.driver import finish_of, ids_of, make_job
from tokenmill.events import Finished, Token
from tokenmill.grammar import lark_grammar
from tokenmill.jobs import Status
from tokenmill_worker.attached.cache_use import CacheUse
from tokenmill_worker.sampling.structured import Constraint

PROMPT = list(range(500, 520))
GREEDY = {"temperature": 0, "max_tokens": 30}


@pytest.fixture
def server(card):
    with Server(card, token_seconds=0.002) as server:
        yield server


@pytest.fixture
def engine(server):
    with attached_to(server, max_batch=4) as engine:
        yield engine


def start_long_job(engine, card, priority=0, **fields):
    job = make_job(card, PROMPT, **GREEDY | {"max_tokens": 2000} | fields)
    run = AttachedRun(engine).add(job, priority=priority)
    return run.until(lambda: len(ids_of(run.logs[job.id])) > 2, "tokens")


def test_capacity_comes_from_the_engine_unless_it_is_given(card):
    with Server(card, "sglang", max_sequences=7, context=512) as server:
        with attached_to(server) as engine:
            assert engine.capacity.sequences == 7 and 500 < engine.capacity.max_model_len <= 512
            log = run_one(engine, make_job(card, range(500, 995), max_tokens=99))
            assert finish_of(log)[0] == "length"
            assert 495 + len(ids_of(log)) == engine.capacity.max_model_len
        with attached_to(server, max_batch=2, max_model_len=64, kv_cache_tokens=99) as engine:
            capacity = engine.capacity
            assert (capacity.sequences, capacity.max_model_len, capacity.tokens) == (2, 64, 99)


def test_a_job_with_more_choices_than_places(server, engine, card):
    prompts = [[500 + each] for each in range(5)]
    run, most = AttachedRun(engine).add(make_job(card, *prompts, n=3, **GREEDY)), 0
    while not run.step().has_ended("job"):
        most = max(most, engine.stats.running_sequences)
    log = run.finish()["job"]
    expected = [server.stand_in.model.greedy(prompt, 30) for prompt in prompts for _ in range(3)]
    assert most == 4 and [ids_of(log, choice) for choice in range(15)] == expected


@pytest.mark.parametrize("priority", [0, 2])
def test_a_job_that_fills_the_engine_makes_way(server, engine, card, priority):
    run = start_long_job(engine, card, priority, n=4, max_tokens=300)
    run.add(make_job(card, [9], id="chat", max_tokens=3)).until(lambda: run.has_ended("chat"))
    assert not any(isinstance(event, Finished) for event in run.logs["job"])
    log, expected = run.finish()["job"], server.stand_in.model.greedy(PROMPT, 300)
    assert engine.stats.preemptions and all(ids_of(log, each) == expected for each in range(4))


def test_aborting_hangs_up_without_a_step(server, engine, card):
    start_long_job(engine, card, n=2)
    engine.abort("job")
    wait_for_equal(lambda: server.stand_in.engine.num_running, 0, "requests", seconds=2)
    assert engine.step() == []


def test_a_job_that_comes_back_gets_none_of_its_old_events(server, engine, card):
    run = start_long_job(engine, card, max_tokens=60)
    time.sleep(0.02)
    log = run_one(engine, run.jobs["job"], run.logs["job"])
    assert ids_of(log) == server.stand_in.model.greedy(PROMPT, 60)


def test_calls_that_fail_are_made_again(server, engine, card):
    server.stand_in.fail_with_503()
    server.stand_in.fail_in_stream(6, after_tokens=3)
    log = run_one(engine, make_job(card, PROMPT, **GREEDY))
    assert ids_of(log) == server.stand_in.model.greedy(PROMPT, 30) and not engine.lost.done()


def test_a_call_that_always_fails_is_a_fault_and_one_that_is_refused_is_final(server, engine, card):
    refused = run_one(engine, make_job(card, [10**6]))[-1]
    assert refused.code == "engine_refused" and "vocabulary" in refused.message
    server.stand_in.fail_with_503(99)
    failed = run_one(engine, make_job(card, PROMPT))[-1]
    assert (failed.status, failed.code) == (Status.FAILED, "engine_error")


def test_a_costly_grammar_leaves_the_thread_that_all_streams_share(engine, card, monkeypatch):
    prepare, calls = Constraint.prepare, []

    def noting(constraint, *arguments, private=None):
        calls.append(private is not None)
        return prepare(constraint, *arguments, private=private)

    monkeypatch.setattr(Constraint, "prepare", noting)
    monkeypatch.setattr("tokenmill_worker.attached.rules.MOST_CREDIT_SECONDS", 0)
    grammar = lark_grammar("start: e\ne: e e | /[a-z ]/")
    log = run_one(engine, make_job(card, PROMPT, grammar=grammar, max_tokens=4, min_tokens=4))
    text = "".join(event.text for event in log if isinstance(event, Token))
    assert text.replace(" ", "").isalpha() and calls.count(True) >= 3


def test_a_dead_engine_is_lost_and_fails_no_job(server, engine, card):
    run = start_long_job(engine, card)
    server.kill()
    assert "connect" in engine.lost.result(30).lower()
    assert not run.step(2).has_ended("job")


def test_a_frozen_engine_is_lost(server, card):
    with attached_to(server, lease_seconds=0.25) as engine, server.frozen():
        assert "has not answered" in engine.lost.result(30)


def test_an_engine_that_answers_but_draws_nothing_is_lost(server, card):
    with attached_to(server, stall_seconds=0.5) as engine:
        time.sleep(1)
        assert not engine.lost.done()  # for it has had nothing to do
        start_long_job(engine, card)
        server.stand_in.flaws.add(Flaw.STALLS)
        assert "no token for 0.5 s" in engine.lost.result(30)


def test_an_engine_that_changes_its_model_is_lost(server, engine):
    server.stand_in.name = "another"
    assert "now serves another" in engine.lost.result(30)


def test_a_call_that_gets_no_answer_beside_others_is_made_again(card, monkeypatch):
    monkeypatch.setattr("tokenmill_worker.attached.connection._STALLS_FOR_ONE_CALL", 0.5)
    with (
        Server(card, token_seconds=0.01, max_sequences=1) as server,
        attached_to(server, stall_seconds=1) as engine,
    ):
        run = start_long_job(engine, card, id="ahead").add(make_job(card, [9], **GREEDY))
        wait_for(lambda: len(server.stand_in.bodies) == 3, "the call to be made again")
        engine.abort(run.jobs.pop("ahead").id)
        assert ids_of(run.finish()["job"]) == server.stand_in.model.greedy([9], 30)


def test_shared_prompts_count_once_in_the_cache(card):
    random, use, held = Random(0), CacheUse(shares_prefixes=True), {}
    for number in range(200):
        if held and random.random() < 0.45:
            use.remove(held.pop(random.choice(list(held))).id)
        else:
            prompt = [random.randint(0, 1)] * 256 + [7] * random.randint(0, 600)
            job = held[number] = make_job(card, prompt, id=str(number), tenant=random.choice("ab"))
            use.add(job, [Token(0, 1, ""), Token(1, 1, ""), Finished(1, "stop")])
        prompts = [(job.tenant, job.prompts[0]) for job in held.values()]
        blocks = {(t, *p[:end]) for t, p in prompts for end in range(256, len(p) + 1, 256)}
        assert use.num_tokens == 256 * len(blocks) + sum(len(p) % 256 + 1 for _, p in prompts)
