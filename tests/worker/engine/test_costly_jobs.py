"""A costly grammar or plugin delays its own job, and changes nobody's tokens."""

import sys
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.scripted import ScriptedModel
from harness.waiting import wait_for
from tests.worker.engine.driver import (
    Recorder,
    Run,
    content_of,
    ids_of,
    make_engine,
    make_job,
    run_all,
    run_one,
)
from tests.worker.engine.test_faults import Faulty
from tests.worker.engine.test_invariance import PROMPTS
from tests.worker.engine.test_overlap import raising_once
from tokenmill.grammar import lark_grammar, regex_grammar
from tokenmill.jobs import Status
from tokenmill_worker.engine import batching
from tokenmill_worker.sampling import allowance, background, deferral
from tokenmill_worker.sampling.sampler import create_sampler
from tokenmill_worker.sampling.structured import PrivateGrammar
from tokenmill_worker.serving.health import may_be_the_workers

PLUGINS = ["tests.support.plugins:costly", "tests.support.plugins:faulty", "dry"]
AMBIGUOUS = lark_grammar("start: e\ne: e e | /[a-z ]/")
ENGINES = pytest.mark.parametrize("options", [{}, {"overlap": True}, {"speculate": True}], ids=str)


class Waiting:
    """A sampler that defers nothing, and so gives the undisturbed run."""

    def __init__(self, sampler):
        self.open, self.sample, self.score = sampler.open, sampler.sample, sampler.score


@pytest.fixture(scope="module")
def sampler(tiny):
    return create_sampler(tiny, processors=PLUGINS)


@pytest.fixture
def undisturbed(tiny, sampler):
    return lambda job: content_of(run_one(make_engine(tiny, sampler=Waiting(sampler)), job))


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


@pytest.fixture
def grammar_gate(monkeypatch):
    """Holds every job's own thread, and only that, before it consumes a token."""
    reached, opened, consume = threading.Event(), threading.Event(), PrivateGrammar.consume

    def held(*arguments):
        reached.set()
        opened.wait(60)
        consume(*arguments)

    monkeypatch.setattr(PrivateGrammar, "consume", held)
    yield reached, opened
    opened.set()


def costly(**arguments):
    return {"costly": arguments}


def step_until(run, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        run.step()


def sampling_threads():
    return {each for each in threading.enumerate() if each.name.startswith("sampling")}


@ENGINES
@pytest.mark.parametrize(("num_jobs", "n", "after"), [(1, 1, 0), (1, 20, 3), (3, 2, 5)])
def test_others_finish_while_plugins_are_held(
    tiny, sampler, undisturbed, gate, options, num_jobs, n, after
):
    held = costly(gate=str(gate), after=after)
    slow = [make_job(tiny, "aaaa", id=str(i), n=n, processors=held) for i in range(num_jobs)]
    others = [
        make_job(tiny, "plain", id="plain", max_tokens=30),
        make_job(tiny, "same plugin", id="same", max_tokens=30, processors=costly()),
    ]
    run = Run(make_engine(tiny, sampler=sampler, **options))
    for job in (*slow, *others):
        run.add(job)
    step_until(run, lambda: run.has_ended("plain") and run.has_ended("same"))
    step_until(run, Path(f"{gate}.reached").exists)
    assert all(len(ids_of(run.logs[job.id])) <= after for job in slow)
    gate.touch()
    logs = run.finish()
    for job in (*slow, *others):
        assert content_of(logs[job.id]) == undisturbed(job)


@ENGINES
@pytest.mark.parametrize("num_logged", [0, 150], ids=["new", "resumed"])
def test_others_finish_while_an_ambiguous_grammar_is_held(
    tiny, sampler, undisturbed, grammar_gate, monkeypatch, options, num_logged
):
    # Only the credit that it starts with: on a busy machine, it would earn enough for every mask.
    monkeypatch.setattr(allowance, "SHARE_OF_TIME", 0)
    monkeypatch.setattr(allowance, "ROW_SECONDS", 0)
    reached, opened = grammar_gate
    params = {"grammar": AMBIGUOUS, "max_tokens": 160, "min_tokens": 160}
    slow, plain = make_job(tiny, "a", id="slow", **params), make_job(tiny, "b", id="plain")
    expected = run_one(make_engine(tiny, sampler=Waiting(sampler)), slow)
    run = Run(make_engine(tiny, sampler=sampler, **options)).add(slow, expected[:num_logged])
    step_until(run, lambda: reached.is_set() or run.has_ended("slow"))
    run.add(plain)
    step_until(run, lambda: run.has_ended("plain"))
    assert not run.has_ended("slow")
    opened.set()
    logs = run.finish()
    assert logs["slow"] == expected
    assert content_of(logs["plain"]) == undisturbed(plain)


def test_a_held_choice_keeps_its_blocks_and_is_computed_once(tiny, sampler, gate):
    model = Recorder(ScriptedModel(tiny, num_blocks=8))
    job = make_job(tiny, range(20), processors=costly(gate=str(gate), after=2, sleep=0.02))
    run = Run(make_engine(tiny, model, sampler)).add(job)
    step_until(run, Path(f"{gate}.reached").exists)
    assert run.step(5).engine.stats.free_tokens == 6 * 16
    gate.touch()
    assert len(ids_of(run.finish()["job"])) == 12
    assert model.num_tokens == 20 + 11


@pytest.mark.parametrize("spins", [False, True])
def test_a_hung_plugin_fails_its_own_job(tiny, undisturbed, gate, monkeypatch, spins):
    monkeypatch.setattr(background, "CALL_LIMIT_SECONDS", 1.0)
    before = sampling_threads()
    hung = make_job(tiny, "a", id="hung", processors=costly(gate=str(gate), spins_at_gate=spins))
    good = make_job(tiny, "b", id="good", processors=costly())
    logs = run_all(
        make_engine(tiny, sampler=create_sampler(tiny, processors=PLUGINS)), [hung, good]
    )
    assert (logs["hung"][-1].status, logs["hung"][-1].code) == (Status.FAILED, "sampling_timeout")
    assert not may_be_the_workers(logs["hung"][-1])
    assert content_of(logs["good"]) == undisturbed(good)
    # With the gate still shut. The shared thread and its watcher may stay, as the sampler does.
    wait_for(lambda: len(sampling_threads() - before) <= 2, "the hung calls to be ended")


def test_a_job_that_ends_leaves_no_thread(tiny, sampler, monkeypatch):
    monkeypatch.setattr(allowance.Allowance, "affords", lambda *_: False)
    before = sampling_threads()
    run = Run(make_engine(tiny, sampler=sampler))
    for name in ("aborted", "completed"):
        run.add(make_job(tiny, "a", id=name, n=2, grammar=AMBIGUOUS, processors=costly()))
    step_until(run, lambda: len(sampling_threads() - before) == 4)
    run.engine.abort(run.jobs.pop("aborted").id)
    run.finish()
    wait_for(lambda: not sampling_threads() - before, "the jobs' threads to end")


@pytest.mark.parametrize(
    ("processors", "code"),
    [
        (costly(sleep=0.03) | {"faulty": {"after": 2}}, "processor_failed"),
        (costly(sleep=0.03) | {"faulty": {"after": 2, "nan": True}}, "invalid_logits"),
        (costly(exits=True), "model_error"),
    ],
)
def test_a_fault_beside_a_deferral_fails_its_own_job(tiny, sampler, processors, code):
    bad, good = make_job(tiny, "a", processors=processors), make_job(tiny, "b", id="good")
    logs = run_all(make_engine(tiny, sampler=sampler), [bad, good])
    assert (logs["job"][-1].code, logs["good"][-1].status) == (code, Status.COMPLETED)


def test_the_blocks_behind_nan_are_not_cached_by_a_deferral(tiny, sampler):
    model = Faulty(tiny, lambda call, logits: call == 1 and logits.fill_(float("nan")))
    engine = make_engine(tiny, model, sampler)
    job = make_job(tiny, range(40), processors=costly(sleep=0.05), max_tokens=1)
    assert run_one(engine, job)[-1].code == "invalid_logits"
    assert run_one(engine, job)[0].cached_tokens == 0


def test_a_deferred_draw_that_raises_once_harms_nobody(tiny, undisturbed):
    own = create_sampler(tiny, processors=PLUGINS)
    own.sample = raising_once(own.sample, 2)
    job = make_job(tiny, "a", processors=costly(sleep=0.05), max_tokens=3, prompt_logprobs=1)
    assert content_of(run_one(make_engine(tiny, sampler=own), job)) == undisturbed(job)


@pytest.mark.parametrize(
    ("neighbour", "rests"), [(None, False), ("costly", False), ("plain", True)]
)
def test_a_job_rests_only_for_a_job_that_is_not_delayed(
    tiny, sampler, monkeypatch, neighbour, rests
):
    asked = []
    monkeypatch.setattr(allowance.Allowance, "affords", lambda *_: False)
    monkeypatch.setattr(background.BackgroundThread, "give_way", lambda *args: asked.append(args))
    jobs = [make_job(tiny, "a", processors=costly())]
    if neighbour:
        processors = costly() if neighbour == "costly" else {}
        jobs.append(make_job(tiny, "b", id="other", processors=processors))
    run_all(make_engine(tiny, sampler=sampler), jobs)
    assert bool(asked) == rests


def test_a_step_with_only_deferred_draws_waits_for_one(tiny, sampler, gate, monkeypatch):
    monkeypatch.setattr(batching, "_IDLE_STEP_SECONDS", 60)
    monkeypatch.setattr(allowance.Allowance, "affords", lambda *_: False)
    job = make_job(tiny, "a", processors=costly(gate=str(gate)), max_tokens=1)
    run = Run(make_engine(tiny, sampler=sampler)).add(job).step()
    threading.Timer(0.1, gate.touch).start()
    assert run.step(2).has_ended("job")


def test_threads_switch_quickly_only_while_a_plugin_runs_apart(tiny, gate, monkeypatch):
    monkeypatch.setattr(allowance.Allowance, "affords", lambda *_: False)
    sys.setswitchinterval(0.005)
    run = Run(make_engine(tiny, sampler=create_sampler(tiny, processors=PLUGINS)))
    run.add(make_job(tiny, "a", processors=costly(gate=str(gate)))).step()
    assert sys.getswitchinterval() < 0.001
    gate.touch()
    run.finish()
    assert sys.getswitchinterval() == pytest.approx(0.005)


def test_others_finish_while_a_validator_is_held(tiny, sampler, undisturbed, gate):
    slow = make_job(tiny, "a", processors=costly(validator_gate=str(gate)))
    run = Run(make_engine(tiny, sampler=sampler)).add(slow).add(make_job(tiny, "b", id="plain"))
    step_until(run, lambda: run.has_ended("plain"))
    assert not run.logs["job"]
    gate.touch()
    assert content_of(run.finish()["job"]) == undisturbed(slow)


PARAMS = st.fixed_dictionaries(
    {"seed": st.integers(0, 3), "max_tokens": st.integers(0, 10), "n": st.integers(1, 3)},
    optional={
        "grammar": st.sampled_from([AMBIGUOUS, regex_grammar("[ae]{4,8}")]),
        "processors": st.sampled_from([costly(), costly() | {"dry": {"allowed_length": 1}}]),
        "logprobs": st.integers(0, 2),
        "logprobs_mode": st.just("processed"),
        "prompt_logprobs": st.just(1),
        "frequency_penalty": st.just(0.7),
        "logit_bias": st.just({64: 1.5}),
        "allowed_token_ids": st.just((64, 68, 256)),  # so that drafts are found, and often right
    },
)


@settings(max_examples=80)
@given(
    arrivals=st.lists(
        st.tuples(PROMPTS, PARAMS, st.integers(0, 2), st.integers(0, 4), st.integers(0, 30)),
        min_size=1,
        max_size=4,
    ),
    chance=st.randoms(use_true_random=True),
    block_size=st.sampled_from([1, 4]),
    cache_tokens=st.integers(32, 70),
    max_batch=st.integers(1, 6),
    max_step_tokens=st.integers(1, 24),
    speculate=st.booleans(),
    overlap=st.booleans(),
)
def test_any_deferrals_give_the_undisturbed_logs(
    tiny, sampler, arrivals, chance, block_size, cache_tokens, **options
):
    model = ScriptedModel(tiny, num_blocks=cache_tokens // block_size, block_size=block_size)
    run, expected = Run(make_engine(tiny, model, sampler, **options)), {}
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(deferral, "_SLICE_SECONDS", 0)
        patches.setattr(
            allowance.Allowance, "affords", lambda job, _: not job.is_busy and chance.random() < 0.5
        )
        for index, (prompts, params, priority, num_steps, cut) in enumerate(arrivals):
            job = make_job(tiny, *prompts, id=str(index), **params)
            log = expected[job.id] = run_one(make_engine(tiny, sampler=Waiting(sampler)), job)
            assert log[-1].status is Status.COMPLETED
            run.add(job, log[: cut % len(log)], priority).step(num_steps)
        for job_id, log in run.finish().items():
            assert content_of(log) == content_of(expected[job_id])
