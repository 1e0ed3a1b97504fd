"""Whatever happens to a job on its way, its log says the same."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.scripted import ScriptedModel, script_text
from tests.worker.engine.driver import Run, content_of, make_engine, make_job, run_one
from tokenmill.jobs import Status

PARAMS = st.fixed_dictionaries(
    {"seed": st.integers(0, 3), "max_tokens": st.integers(0, 14), "n": st.integers(1, 3)},
    optional={
        "stop": st.just(("te", "aaa")),
        "logprobs": st.integers(0, 2),
        "prompt_logprobs": st.integers(0, 1),
        "frequency_penalty": st.just(0.7),
        "allowed_token_ids": st.just((64, 68)),  # so that drafts are found, and often right
    },
)
PROMPTS = st.lists(
    st.builds(
        lambda shared, own: [64, 68] * shared + own,
        st.integers(0, 7),
        st.lists(st.sampled_from([64, 68, 83]), min_size=1, max_size=6),
    ),
    min_size=1,
    max_size=2,
)
ARRIVALS = st.tuples(PROMPTS, PARAMS, st.integers(0, 2), st.integers(0, 4), st.integers(0, 30))


@settings(max_examples=60)
@given(
    arrivals=st.lists(ARRIVALS, min_size=1, max_size=5),
    block_size=st.sampled_from([1, 4]),
    cache_tokens=st.integers(36, 80),
    max_batch=st.integers(1, 6),
    max_step_tokens=st.integers(1, 24),
    speculate=st.booleans(),
)
def test_any_schedule_gives_each_job_its_undisturbed_output(
    tiny, arrivals, block_size, cache_tokens, **options
):
    model = ScriptedModel(tiny, num_blocks=cache_tokens // block_size, block_size=block_size)
    run, expected = Run(make_engine(tiny, model, **options)), {}
    for index, (prompts, params, priority, num_steps, cut) in enumerate(arrivals):
        job = make_job(tiny, *prompts, id=str(index), **params)
        log = expected[job.id] = run_one(make_engine(tiny), job)
        assert log[-1].status is Status.COMPLETED
        run.add(job, log[: cut % len(log)], priority).step(num_steps)
    for job_id, log in run.finish().items():
        assert content_of(log) == content_of(expected[job_id])


@pytest.mark.parametrize(
    ("prompts", "params"),
    [
        ([script_text("a雪 🦊 नमस्ते end")], {"stop": ("🦊 x", "ते e"), "max_tokens": 99}),
        ([script_text("ab"), "b"], {"n": 2, "max_tokens": 5, "prompt_logprobs": 1, "logprobs": 1}),
        (["a"], {"n": 3, "repetition_penalty": 1.5, "presence_penalty": 1, "stop": ("t",)}),
        (["a"], {"min_tokens": 4, "stop_token_ids": tuple(range(64, 80))}),
        (["ab", "cd"], {"n": 2, "max_tokens": 0, "prompt_logprobs": 0}),
    ],
)
def test_resuming_at_every_cut_equals_the_undisturbed_run(tiny, prompts, params):
    job = make_job(tiny, *prompts, **params)
    log = run_one(make_engine(tiny), job)
    assert log[-1].status is Status.COMPLETED
    for cut in range(len(log) + 1):
        assert content_of(run_one(make_engine(tiny), job, log[:cut])) == content_of(log)
