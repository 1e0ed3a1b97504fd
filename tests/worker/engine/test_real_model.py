"""The engine on the real model and the CPU kernels."""

import pytest
import torch

from tests.worker.engine.driver import (
    Recorder,
    Run,
    content_of,
    ids_of,
    make_engine,
    make_job,
    run_all,
    run_one,
    tokens_of,
)
from tokenmill_worker.loading.loader import load_model

PROMPT = "The mill by the river ground wheat all day. " * 3 + "The mill by the"


@pytest.fixture(scope="module")
def model(card):
    return load_model(card, kv_cache_tokens=512, threads=2)


@pytest.fixture(scope="module")
def job(card):
    params = {"temperature": 0.7, "top_p": 0.95, "frequency_penalty": 0.1, "seed": 3}
    return make_job(card, PROMPT, logprobs=3, max_tokens=10, ignore_eos=True, **params)


@pytest.fixture(scope="module")
def alone(card, model, job):
    return run_one(make_engine(card, model), job)


def test_the_same_bits_in_a_batch_with_other_chunks(card, model, job, alone):
    others = [make_job(card, text, id=text, max_tokens=8) for text in ["One two", "Why is it so?"]]
    logs = run_all(make_engine(card, model, max_step_tokens=13), [others[0], job, others[1]])
    assert logs[job.id] == alone


def test_the_same_bits_in_the_overlapped_order(card, model, job, alone):
    other = make_job(card, "One two three", id="other", temperature=0, stop=(" ",))
    logs = run_all(make_engine(card, model, max_step_tokens=13, overlap=True), [job, other])
    assert logs[job.id] == alone


def test_the_same_bits_on_one_thread(card, job, alone):
    threads = torch.get_num_threads()
    try:
        model = load_model(card, kv_cache_tokens=64, threads=1)
        assert run_one(make_engine(card, model), job) == alone
    finally:
        torch.set_num_threads(threads)


def test_the_same_bits_after_a_preemption_and_a_prefix_hit(card, model, job, alone):
    run = Run(make_engine(card, model, max_batch=1)).add(job, priority=1).step(4)
    assert run.add(make_job(card, "Hi", id="urgent", max_tokens=1)).finish()[job.id] == alone
    assert run.engine.stats.preemptions == 1
    again = run_one(run.engine, job)
    assert (again[0].cached_tokens, again[1:]) == (32, alone[1:])


def test_the_same_bits_after_a_resume(card, model, job, alone):
    assert run_one(make_engine(card, model), job, alone[:6]) == alone


def test_the_same_bits_in_fewer_steps_with_speculation(card, model, job, alone):
    engine = make_engine(card, model, speculate=True)
    assert content_of(run_one(engine, job)) == content_of(alone)
    assert engine.stats.accepted_draft_tokens > 0
    assert engine.stats.steps == 10 - engine.stats.accepted_draft_tokens
    assert engine.stats.logprob_rows == 10


def test_greedy_tokens_and_all_logprobs_match_transformers(card, model):
    transformers = pytest.importorskip("transformers")
    job = make_job(card, "The capital of France", temperature=0, logprobs=0, prompt_logprobs=0)
    recorder = Recorder(model)
    log = run_one(make_engine(card, recorder, max_step_tokens=3), job)
    assert max(len(batch.token_ids) for batch in recorder.batches) == 3

    ids = torch.tensor(job.prompts[0] + ids_of(log))
    plain = transformers.AutoModelForCausalLM.from_pretrained(card.folder, dtype=torch.float32)
    with torch.no_grad():
        expected = plain(ids[None, :-1]).logits[0].log_softmax(1)
    assert ids_of(log) == expected[len(job.prompts[0]) - 1 :].argmax(1).tolist()
    entries = log[0].logprobs + [token.logprobs for token in tokens_of(log)]
    wanted = expected.gather(1, ids[1:, None]).flatten().tolist()
    assert [entry.logprob for entry in entries] == pytest.approx(wanted, abs=1e-3)
