"""The engine that pools, on a model whose vector tells which tokens it has read."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import EMBEDDER
from tests.support.poolers import served
from tokenmill.events import Ended, Pooled
from tokenmill.jobs import Job, Status
from tokenmill.params import NO_SAMPLING, PoolingParams
from tokenmill_worker.engine.pooling import PoolingEngine
from tokenmill_worker.scheduling.pooling import PoolingJobs

RAISES, GIVES_NAN, BREAKS_THE_DEVICE = 901, 902, 903
STEP_TOKENS, PADDING = 64, 6

prompts = st.lists(st.lists(st.integers(1, 900), min_size=1, max_size=80), min_size=1, max_size=9)


class Echo:
    most_padding = PADDING

    def __init__(self):
        self.passes = []

    def forward(self, inputs):
        self.passes.append(inputs)
        firsts = [each.token_ids[0] for each in inputs]
        if RAISES in firsts:
            raise IndexError("out of range")
        if BREAKS_THE_DEVICE in firsts:
            raise RuntimeError("CUDA error: unspecified launch failure")
        return np.array([values_of(each.token_ids) for each in inputs], np.float32)


def values_of(token_ids):
    return [np.nan if token_ids[0] == GIVES_NAN else sum(token_ids), len(token_ids), token_ids[0]]


def new_engine(threads=1):
    jobs = PoolingJobs(served(EMBEDDER).card, max_inputs=16, max_step_tokens=STEP_TOKENS)
    return PoolingEngine(model := Echo(), jobs, threads), model


def job(name, prompts, **params):
    return Job(id=name, prompts=prompts, params=NO_SAMPLING, pooling=PoolingParams(**params))


def run(engine):
    logs = {}
    while events := engine.step():
        for job_id, event in events:
            logs.setdefault(job_id, []).append(event)
    return logs


def assert_whole(log, prompts, dimensions=None):
    *vectors, ending = log
    assert ending == Ended(Status.COMPLETED)
    assert sorted(event.choice for event in vectors) == list(range(len(prompts)))
    for event in vectors:
        values = np.array(values_of(prompts[event.choice])[:dimensions])
        assert np.allclose(np.frombuffer(event.vector, "<f4"), values / np.linalg.norm(values))


@given(st.lists(st.tuples(prompts, st.integers(0, 2), st.sampled_from([None, 1, 2])), max_size=8))
def test_each_input_is_read_once_in_a_pass_of_inputs_about_as_long(asked):
    engine, model = new_engine()
    for number, (its_prompts, priority, dimensions) in enumerate(asked):
        engine.add(job(str(number), its_prompts, dimensions=dimensions), priority=priority)
    logs = run(engine)
    for number, (its_prompts, _, dimensions) in enumerate(asked):
        assert_whole(logs[str(number)], its_prompts, dimensions)
    lengths = [[len(each.token_ids) for each in inputs] for inputs in model.passes]
    assert sum(map(sum, lengths)) == engine.stats.prompt_tokens
    assert sum(map(len, lengths)) == sum(len(its_prompts) for its_prompts, _, _ in asked)
    for each in lengths:
        assert max(each) * len(each) - sum(each) <= PADDING
        assert sum(each) <= STEP_TOKENS or len(each) == 1


def test_inputs_of_different_jobs_share_a_pass_by_their_length():
    engine, model = new_engine()
    engine.add(job("a", [[1] * 20, [2] * 3]))
    engine.add(job("b", [[3] * 2, [4] * 19]))
    assert len(engine.step()) == 6
    assert [[each.token_ids[0] for each in inputs] for inputs in model.passes] == [[1, 4], [2, 3]]


@given(prompts, st.integers(0, 9))
def test_a_job_goes_on_from_the_inputs_that_are_logged(prompts, num_logged):
    first, _ = new_engine()
    first.add(job("a", prompts))
    log = run(first)["a"][:-1][:num_logged]
    second, model = new_engine()
    second.add(job("a", prompts), log)
    assert_whole(log + run(second)["a"], prompts)
    assert sum(map(len, model.passes)) == len(prompts) - len(log)


def test_a_small_job_does_not_wait_for_a_large_one():
    engine, _ = new_engine()
    engine.add(job("large", [[1] * 30] * 100))
    engine.step()
    engine.add(job("small", [[2] * 30]))
    assert ("small", Ended(Status.COMPLETED)) in engine.step()


def test_a_lower_lane_gives_way_but_is_not_starved():
    engine, _ = new_engine()
    engine.add(job("bulk", [[1] * 60] * 100), priority=2)
    engine.add(job("urgent", [[2] * 60] * 100), priority=0)
    served_jobs = [job_id for _ in range(18) for job_id, _ in engine.step()]
    assert served_jobs == (["urgent"] * 8 + ["bulk"]) * 2


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("prompt", "code"),
    [
        ([RAISES], "model_error"),
        ([GIVES_NAN], "invalid_logits"),
        ([], "invalid_prompt"),
        ([30522], "invalid_prompt"),
        ([1] * 257, "context_length_exceeded"),
    ],
)
def test_a_bad_input_fails_its_own_job_alone(prompt, code, threads):
    engine, _ = new_engine(threads)
    good = [[5], [6, 7]]
    for name, its_prompts in {"a": good, "bad": [[1], prompt, [1] * 60], "b": good}.items():
        engine.add(job(name, its_prompts))
    logs = run(engine)
    *vectors, ending = logs.pop("bad")
    assert (ending.status, ending.code) == (Status.FAILED, code)
    assert all(isinstance(event, Pooled) for event in vectors)
    assert_whole(logs["a"], good)
    assert_whole(logs["b"], good)


def test_a_broken_device_ends_the_engine_and_no_job():
    engine, _ = new_engine()
    engine.add(job("a", [[BREAKS_THE_DEVICE]]))
    with pytest.raises(RuntimeError, match="CUDA error"):
        engine.step()


def test_a_job_that_is_aborted_has_no_more_events():
    engine, _ = new_engine()
    for name, prompt in {"long": [1] * 60, "invalid": [], "kept": [1]}.items():
        engine.add(job(name, [prompt] * 3))
    engine.abort("long")
    engine.abort("invalid")
    assert run(engine).keys() == {"kept"}


def test_passes_that_run_side_by_side_share_the_threads_and_leave_the_callers_alone():
    before, seen = torch.get_num_threads(), set()
    engine, model = new_engine(threads=6)
    forward = model.forward
    model.forward = lambda inputs: seen.add(torch.get_num_threads()) or forward(inputs)
    engine.add(job("a", its_prompts := [[number] * 5 for number in range(1, 13)]))
    assert_whole(run(engine)["a"], its_prompts)
    assert ([len(each) for each in model.passes], seen) == ([4, 4, 4], {2})
    assert torch.get_num_threads() == before
