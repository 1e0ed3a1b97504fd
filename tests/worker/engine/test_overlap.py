"""The order that a GPU uses, in which each pass is launched before the last is detokenised."""

import json
from itertools import count, groupby

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.scripted import NAN, RAISE, ScriptedModel, script, script_text
from tests.worker.engine.driver import (
    Recorder,
    Run,
    content_of,
    ids_of,
    make_engine,
    make_job,
    run_all,
    run_one,
    text_of,
)
from tests.worker.engine.test_faults import Faulty, raise_at
from tests.worker.engine.test_invariance import PROMPTS
from tokenmill.events import Token
from tokenmill.jobs import Status
from tokenmill.settings import WorkerSettings
from tokenmill_worker.engine import build, overlap
from tokenmill_worker.sampling.sampler import create_sampler
from tokenmill_worker.scheduling.scheduler import Scheduler
from tokenmill_worker.text.output import Output

GRAMMAR = json.dumps({"grammars": [{"lark_grammar": "start: /(the [ao] ){1,2}/"}]})
PARAMS = st.fixed_dictionaries(
    {"seed": st.integers(0, 3), "max_tokens": st.integers(0, 14), "n": st.integers(1, 3)},
    optional={
        "stop": st.just(("e", " a", "to")),
        "stop_token_ids": st.just((64, 83)),
        "logprobs": st.integers(0, 2),
        "frequency_penalty": st.just(0.7),
        "processors": st.just({"dry": {"allowed_length": 1}}),
    },
)
ARRIVALS = st.fixed_dictionaries(
    {
        "prompts": PROMPTS,
        "params": PARAMS,
        "extra": st.sampled_from([{}, {}, {"prompt_logprobs": 1}, {"grammar": GRAMMAR}]),
        "priority": st.integers(0, 2),
        "cut": st.integers(0, 30),
        "num_steps": st.integers(0, 5),
        "then": st.sampled_from([None, None, "abort", "resume"]),
    }
)
FAULTS = st.one_of(
    st.none(),
    st.tuples(st.sampled_from([RAISE, NAN]), st.integers(0, 4)),
    st.tuples(st.sampled_from(["forward", "sample"]), st.integers(1, 12)),
)


@pytest.fixture(scope="module")
def sampler(tiny):
    return create_sampler(tiny, processors=["dry"])


def raising_once(function, call):
    calls = count(1)

    def raising(*arguments):
        result = function(*arguments)
        if next(calls) == call:
            raise RuntimeError("once")
        return result

    return raising


@settings(max_examples=100)
@given(
    arrivals=st.lists(ARRIVALS, min_size=1, max_size=5),
    fault=FAULTS,
    block_size=st.sampled_from([1, 4]),
    cache_tokens=st.integers(40, 90),
    max_batch=st.integers(1, 6),
    max_step_tokens=st.integers(1, 24),
)
def test_any_overlapped_run_gives_the_serial_logs(
    tiny, sampler, arrivals, fault, block_size, cache_tokens, **options
):
    def serial(job):
        return run_one(make_engine(tiny, sampler=sampler), job)

    kind, when = fault or (None, None)
    model = Recorder(
        ScriptedModel(tiny, num_blocks=cache_tokens // block_size, block_size=block_size)
    )
    own_sampler = create_sampler(tiny, processors=["dry"]) if kind == "sample" else sampler
    if kind in ("forward", "sample"):
        owner = model if kind == "forward" else own_sampler
        setattr(owner, kind, raising_once(getattr(owner, kind), when))
    run, expected = Run(make_engine(tiny, model, own_sampler, overlap=True, **options)), {}
    aborted = {}
    for index, arrival in enumerate(arrivals):
        if kind in (RAISE, NAN) and index == when % len(arrivals):
            bad = make_job(tiny, kind, id="bad", n=2)
            expected["bad"] = serial(bad)
            run.add(bad)
        params = arrival["params"] | arrival["extra"]
        job = make_job(tiny, *arrival["prompts"], id=str(index), **params)
        log = expected[job.id] = serial(job)
        assert log[-1].status is Status.COMPLETED
        run.add(job, log[: arrival["cut"] % len(log)], arrival["priority"])
        run.step(arrival["num_steps"])
        if arrival["then"] == "resume":
            run.add(job, run.logs[job.id], arrival["priority"])
        elif arrival["then"] == "abort":
            run.engine.abort(run.jobs.pop(job.id).id)
            aborted[job.id] = list(run.logs[job.id])
    logs = run.finish()
    for job_id in run.jobs:
        assert content_of(logs[job_id]) == content_of(expected[job_id])
    for job_id, log in aborted.items():
        assert logs[job_id] == log
        for key, events in content_of(log).items():
            assert events == content_of(expected[job_id])[key][: len(events)]
    assert all(batch.token_ids.min() >= 0 for batch in model.batches)

    # The next turn reads whatever the run has left in the prefix cache.
    turn = make_job(tiny, arrivals[-1]["prompts"][0] + ids_of(expected[job.id]) + [7], max_tokens=2)
    assert content_of(run_one(run.engine, turn)) == content_of(serial(turn))


@pytest.fixture
def traced(tiny, monkeypatch):
    """Does one step of a run, and gives its stages in the order that they ran."""
    stages = []

    def trace(owner, name, stage):
        function = getattr(owner, name)

        def noting(*arguments):
            stages.append(stage)
            return function(*arguments)

        monkeypatch.setattr(owner, name, noting)

    trace(Scheduler, "schedule", "schedule")
    trace(Scheduler, "schedule_without_preempting", "schedule")
    trace(overlap, "pack", "pack")
    trace(ScriptedModel, "forward", "launch")
    trace(type(create_sampler(tiny)), "sample", "sync")
    trace(Output, "push", "detokenise")

    def step(run):
        stages.clear()
        run.step()
        return " ".join(stage for stage, _ in groupby(stages))

    return step


OVERLAPPED = "schedule pack sync launch detokenise"


def test_nothing_comes_between_a_sync_and_the_next_launch(tiny, traced):
    run = Run(make_engine(tiny, overlap=True, max_batch=2, max_step_tokens=16))
    run.add(make_job(tiny, "a", id="first", max_tokens=40))
    assert traced(run) == f"schedule pack launch {OVERLAPPED}"
    # Across arrivals, a prompt in chunks, a full batch with a queue, stops and new blocks.
    run.add(make_job(tiny, range(40), id="long", max_tokens=5))
    run.add(make_job(tiny, script([65, 66]), id="stops"))
    assert [traced(run) for _ in range(38)] == [OVERLAPPED] * 38
    assert [run.has_ended(name) for name in ["long", "stops"]] == [True, True]
    assert len(ids_of(run.logs["first"])) == 39
    assert traced(run) == "schedule sync detokenise"
    assert run.has_ended("first")


def test_only_the_step_that_preempts_waits(tiny, traced):
    run = Run(make_engine(tiny, overlap=True, max_batch=1))
    run.add(make_job(tiny, "a", id="slow"), priority=1).step(3).add(make_job(tiny, "b"))
    assert [traced(run) for _ in range(3)] == [
        "schedule sync detokenise",
        f"schedule pack launch {OVERLAPPED}",
        OVERLAPPED,
    ]
    assert run.engine.stats.preemptions == 1


@pytest.mark.parametrize(
    ("device", "speculate", "overlaps"),
    [("cuda", "off", True), ("cuda", "ngram", False), ("cpu", "off", False)],
)
def test_a_worker_overlaps_on_cuda_unless_it_speculates(
    tiny, sampler, traced, monkeypatch, device, speculate, overlaps
):
    monkeypatch.setattr(build, "create_sampler", lambda *_, **__: sampler)
    options = WorkerSettings(speculate=speculate)
    engine = build.build_engine(tiny, options, device, lambda card, **_: ScriptedModel(card))
    run = Run(engine).add(make_job(tiny, "a")).step()
    assert traced(run) == (OVERLAPPED if overlaps else "schedule launch sync detokenise")


@pytest.mark.parametrize(("params", "num_wasted"), [({"max_tokens": 3}, 0), ({"stop": ("c",)}, 1)])
def test_a_stop_wastes_one_position_and_counts_nothing(tiny, params, num_wasted):
    job = make_job(tiny, script_text("abcdef"), logprobs=1, **params)
    other = make_job(tiny, "x", id="other", max_tokens=6)
    model = Recorder(ScriptedModel(tiny))
    engine, serial = make_engine(tiny, model, overlap=True), make_engine(tiny, ScriptedModel(tiny))
    logs = run_all(engine, [job, other])
    assert logs == run_all(serial, [job, other])
    assert model.num_tokens == len(job.prompts[0]) + 2 + num_wasted + 6
    assert engine.stats == serial.stats
    assert engine.stats.logprob_rows == sum(isinstance(event, Token) for event in logs["job"]) == 3


@pytest.mark.parametrize("directive", [RAISE, NAN])
@pytest.mark.parametrize("stop", [("]",), ()])
def test_a_fault_in_mid_decode_fails_its_job_unless_that_had_stopped(tiny, directive, stop):
    jobs = [
        make_job(tiny, script_text(directive), id="bad", stop=stop),
        make_job(tiny, "good", max_tokens=20),
    ]
    logs = run_all(make_engine(tiny, overlap=True), jobs)
    assert logs == run_all(make_engine(tiny), jobs)
    assert text_of(logs["bad"]).startswith(directive[:-1])
    assert logs["bad"][-1].status is (Status.COMPLETED if stop else Status.FAILED)


def test_a_broken_device_stops_the_engine_in_a_pass_launched_ahead(tiny):
    model = Faulty(tiny, raise_at(2, torch.AcceleratorError("gone")))
    run = Run(make_engine(tiny, model, overlap=True)).add(make_job(tiny, "a"))
    with pytest.raises(torch.AcceleratorError):
        run.step()


def test_drawn_tokens_reach_the_prefix_cache_and_wasted_ones_do_not(tiny):
    engine = make_engine(tiny, ScriptedModel(tiny, block_size=1), overlap=True)
    job = make_job(tiny, script_text("abcdef"), stop=("d",))
    turn = job.prompts[0] + ids_of(run_one(engine, job))
    assert run_one(engine, make_job(tiny, [*turn, 7]))[0].cached_tokens == len(turn) - 1


def test_a_sequence_that_outgrows_the_cache_fails_as_it_does_in_the_serial_order(tiny):
    job = make_job(tiny, range(28))
    serial, overlapped = (
        run_one(make_engine(tiny, ScriptedModel(tiny, num_blocks=2), overlap=mode), job)
        for mode in [False, True]
    )
    assert overlapped == serial
    assert overlapped[-1].code == "kv_cache_too_small"
