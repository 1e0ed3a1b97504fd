"""With LongRoPE, each token is drawn as from transformers' plain pass over all tokens before it."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import make_checkpoint
from tests.worker.engine.driver import (
    Recorder,
    Run,
    content_of,
    ids_of,
    make_engine,
    make_job,
    run_one,
    tokens_of,
)
from tests.worker.model.driver import random_tokens
from tokenmill.catalog import open_model
from tokenmill_worker.loading.loader import load_model

ORIGINAL = 70  # more than two blocks, and not at the edge of one
TEXT = [7, 8, 8] * 10 + random_tokens(40) + [7, 8, 8] * 10


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    make_checkpoint(folder, "phi3", original_max_position_embeddings=ORIGINAL, sliding_window=None)
    return open_model(str(folder))


@pytest.fixture(scope="module")
def models(phi):
    """As on three workers. The first has no room for a long sequence."""
    return {
        tokens: load_model(phi.with_context_at_most(tokens), kv_cache_tokens=tokens)
        for tokens in (64, 128, 512)
    }


def job_of(phi, length, **params):
    """Two allowed tokens make drafts that are often right."""
    defaults = {"max_tokens": 16, "logprobs": 2, "prompt_logprobs": 0, "allowed_token_ids": (7, 8)}
    return make_job(phi, TEXT[:length], **defaults | params)


@pytest.mark.parametrize("length", [5, ORIGINAL - 6, ORIGINAL, ORIGINAL + 1])
@torch.no_grad()
def test_logprobs_match_transformers_before_across_and_past_the_original_context(
    phi, models, length
):
    log = run_one(make_engine(phi, models[512]), job_of(phi, length))
    plain = transformers.AutoModelForCausalLM.from_pretrained(phi.folder, dtype=torch.float32)
    ids = TEXT[:length] + ids_of(log)

    def logprobs(end):
        return plain(torch.tensor([ids[:end]])).logits[0].log_softmax(1)

    expected = logprobs(length)[range(length - 1), ids[1:length]].tolist()
    expected += [logprobs(end)[-1, ids[end]].item() for end in range(length, len(ids))]
    entries = log[0].logprobs + [token.logprobs for token in tokens_of(log)]
    assert [entry.logprob for entry in entries] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("length", "again"), [(5, 0), (ORIGINAL - 6, ORIGINAL), (ORIGINAL + 1, 0)])
def test_only_a_reply_that_crosses_is_computed_again(phi, models, length, again):
    recorder = Recorder(models[512])
    recorder.short_context = ORIGINAL
    run_one(make_engine(phi, recorder), job_of(phi, length))
    assert recorder.num_tokens == length + 15 + again


def test_short_and_long_sequences_each_find_their_own_prefix(phi, models):
    engine = make_engine(phi, models[512])
    jobs = [job_of(phi, length, max_tokens=1, prompt_logprobs=None) for length in (66, 99, 67, 98)]
    assert [run_one(engine, job)[0].cached_tokens for job in jobs] == [0, 0, 64, 96]


def test_a_reply_begun_where_no_sequence_is_long_goes_on_elsewhere(phi, models):
    job = job_of(phi, 58)
    begun = run_one(make_engine(phi, models[64], context_length=64), job)[:5]
    expected = run_one(make_engine(phi, models[512]), job)
    assert run_one(make_engine(phi, models[128]), job, begun) == expected


ARRIVALS = st.tuples(
    st.integers(ORIGINAL - 18, ORIGINAL + 3),
    st.fixed_dictionaries({"n": st.integers(1, 2), "prompt_logprobs": st.sampled_from([None, 0])}),
    st.integers(0, 1),
    st.integers(0, 8),
    st.integers(0, 30),
)


@settings(max_examples=30)
@given(
    arrivals=st.lists(ARRIVALS, min_size=1, max_size=4),
    cache_tokens=st.sampled_from([128, 512]),
    max_batch=st.integers(1, 5),
    max_step_tokens=st.integers(8, 100),
    speculate=st.booleans(),
    overlap=st.booleans(),
)
def test_any_schedule_gives_the_same_bits(phi, models, arrivals, cache_tokens, **options):
    jobs = [
        job_of(phi, length, id=str(index), seed=index, **params)
        for index, (length, params, *_) in enumerate(arrivals)
    ]
    expected = {job.id: run_one(make_engine(phi, models[512]), job) for job in jobs}
    run = Run(make_engine(phi, models[cache_tokens], **options))
    for job, (*_, priority, num_steps, cut) in zip(jobs, arrivals, strict=True):
        log = expected[job.id]
        run.add(job, log[: cut % len(log)], priority).step(num_steps)
    for job_id, log in run.finish().items():
        assert content_of(log) == content_of(expected[job_id])


@pytest.mark.parametrize("length", range(ORIGINAL - 8, ORIGINAL + 1, 2))
def test_drafts_stop_at_the_original_context(phi, models, length):
    job = job_of(phi, length, allowed_token_ids=(8,))
    engine = make_engine(phi, models[512], speculate=True)
    assert run_one(engine, job) == run_one(make_engine(phi, models[512]), job)
    assert engine.stats.accepted_draft_tokens
