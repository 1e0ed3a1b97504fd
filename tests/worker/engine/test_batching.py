import json

import pytest

from harness.scripted import ScriptedModel
from tests.support import GARDEN
from tests.worker.engine.driver import (
    Recorder,
    Run,
    content_of,
    finish_of,
    ids_of,
    make_engine,
    make_job,
    run_all,
    run_one,
    text_of,
    tokens_of,
)
from tokenmill.events import Ended, Finished, Prefilled
from tokenmill.jobs import Status
from tokenmill_worker.sampling.sampler import create_sampler
from tokenmill_worker.scheduling.scheduler import MAX_SCORED_TOKENS

PROMPT = list(range(100))


def test_seeded_choices_differ_end_apart_and_repeat_by_index(card):
    job = make_job(card, "x", n=3, stop=(" apple",), max_tokens=200)
    log = run_one(make_engine(card), job)
    assert len({len(ids_of(log, choice)) for choice in range(3)}) == 3
    assert content_of(run_one(make_engine(card, max_batch=1), job)) == content_of(log)


def test_rows_of_a_mixed_batch_equal_their_runs_alone(card):
    jobs = [
        make_job(card, "plain", id="a", max_tokens=9),
        make_job(card, "five", id="b", logprobs=5, max_tokens=4),
        make_job(card, "forced", id="c", logprobs=1, temperature=0, logit_bias={GARDEN: 100}),
    ]
    run = Run(make_engine(card))
    for job in jobs:
        run.add(job).step(2)
    logs = run.finish()
    for job in jobs:
        assert logs[job.id] == run_one(make_engine(card), job)
    assert {token.logprobs for token in tokens_of(logs["a"])} == {None}
    assert run.engine.stats.logprob_rows == 4 + 12
    assert run.engine.stats.generated_tokens == 9 + 4 + 12


@pytest.mark.parametrize(
    ("tenant", "salt", "cached"), [("ab", "c", 96), ("ab", "", 0), ("x", "c", 0), ("a", "bc", 0)]
)
def test_a_prefix_is_shared_only_within_a_tenant_and_salt(tiny, tenant, salt, cached):
    engine = make_engine(tiny)
    first = run_one(engine, make_job(tiny, PROMPT, tenant="ab", cache_salt="c"))
    second = run_one(engine, make_job(tiny, PROMPT, tenant=tenant, cache_salt=salt))
    assert (first[0], second[0]) == (Prefilled(0, 0), Prefilled(0, cached))
    assert first[1:] == second[1:]
    assert (engine.stats.prompt_tokens, engine.stats.cached_prompt_tokens) == (200, cached)


def test_the_next_turn_reuses_the_last_reply(tiny):
    engine = make_engine(tiny)
    reply = ids_of(run_one(engine, make_job(tiny, PROMPT, max_tokens=30)))
    assert run_one(engine, make_job(tiny, [*PROMPT, *reply, 7]))[0].cached_tokens == 128


def test_choices_share_one_prefill(tiny):
    model = Recorder(ScriptedModel(tiny))
    run_one(make_engine(tiny, model), make_job(tiny, PROMPT, n=20, max_tokens=1))
    assert model.num_tokens == 100 + 19 * (100 % 16)


@pytest.mark.parametrize("n", [4, 50])
def test_a_large_job_makes_room_for_a_later_one(tiny, n):
    large = make_job(tiny, "large", id="large", n=n, max_tokens=20)
    run = Run(make_engine(tiny, max_batch=4)).add(large).step(3)
    assert (run.engine.stats.running_sequences, run.engine.stats.waiting_sequences) == (4, 0)
    run.add(make_job(tiny, "small", id="small", max_tokens=3)).step(3)
    assert run.has_ended("small")
    assert content_of(run.finish()["large"]) == content_of(run_one(make_engine(tiny), large))


def test_urgent_work_displaces_other_work_which_loses_nothing(tiny):
    slow = make_job(tiny, PROMPT, id="slow")
    run = Run(make_engine(tiny, max_batch=1)).add(slow, priority=2).step(5)
    run.add(make_job(tiny, "now", id="urgent", max_tokens=2)).step(2)
    assert run.has_ended("urgent")
    assert run.finish()["slow"] == run_one(make_engine(tiny), slow)
    assert run.engine.stats.preemptions == 1


def test_abort_frees_everything_and_gives_no_event(tiny):
    run = Run(make_engine(tiny, max_batch=2))
    run.add(make_job(tiny, "a", "b", id="running", n=3)).step(2)
    run.add(make_job(tiny, "c", id="waiting"), priority=1).add(make_job(tiny, [], id="failed"))
    for job_id in ["running", "waiting", "failed", "unknown"]:
        run.engine.abort(job_id)
    assert run.engine.step() == []
    assert (run.engine.stats.kv_usage, run.engine.stats.waiting_sequences) == (0, 0)


@pytest.mark.parametrize(("length", "num_tokens"), [(95, 5), (100, 0)])
def test_a_choice_ends_at_the_context_length(tiny, length, num_tokens):
    log = run_one(make_engine(tiny, context_length=100), make_job(tiny, PROMPT[:length]))
    assert (len(ids_of(log)), finish_of(log)) == (num_tokens, ("length", None))


def test_max_tokens_zero_only_scores(tiny):
    log = run_one(make_engine(tiny), make_job(tiny, PROMPT, n=2, max_tokens=0, prompt_logprobs=1))
    assert len(log[0].logprobs) == 99
    assert log[1:] == [Finished(0, "length"), Finished(1, "length"), Ended(Status.COMPLETED)]


def test_prompt_logprobs_are_computed_once_in_bounded_rows_whatever_is_cached(tiny):
    job = make_job(tiny, PROMPT * 4, prompt_logprobs=2, n=2)
    expected = content_of(run_one(make_engine(tiny, max_step_tokens=7), job))
    model = Recorder(ScriptedModel(tiny, num_blocks=27))
    run = Run(make_engine(tiny, model, max_step_tokens=4096))
    run.add(make_job(tiny, PROMPT * 4, id="warm")).finish()
    run.add(job, priority=1).step(2).add(make_job(tiny, [5] * 400, id="evicts"))
    assert content_of(run.finish()["job"]) == expected
    assert run.engine.stats.preemptions > 0
    assert run.engine.stats.logprob_rows == 399
    assert content_of(run_one(run.engine, job)) == expected
    assert max(len(batch.logit_rows) for batch in model.batches) == MAX_SCORED_TOKENS


class Compiling:
    """A sampler whose slots for seed 1 are not ready until told."""

    def __init__(self, sampler):
        self._sampler, self.held = sampler, []

    def open(self, params, choice, prompt):
        slot = Delayed(self._sampler.open(params, choice, prompt), ready=params.seed != 1)
        self.held.append(slot)
        return slot

    def sample(self, logits, rows, slots):
        assert all(slot.ready for slot in slots)
        return self._sampler.sample(logits, rows, [slot.inner for slot in slots])


class Delayed:
    def __init__(self, inner, ready):
        self.inner, self.ready, self.num_closes = inner, ready, 0

    def advance(self, token_id):
        assert self.ready
        self.inner.advance(token_id)

    def close(self):
        self.num_closes += 1
        self.inner.close()


def test_a_compiling_grammar_holds_up_only_its_own_job(tiny):
    job = make_job(tiny, "slow", seed=1)
    expected = run_one(make_engine(tiny), job)
    sampler = Compiling(create_sampler(tiny))
    run = Run(make_engine(tiny, sampler=sampler, max_batch=1)).add(job, expected[:4])
    run.add(make_job(tiny, "quick", id="quick")).step(15)
    assert run.has_ended("quick")
    assert run.logs["job"] == expected[:4]
    sampler.held[0].ready = True
    assert run.finish()["job"] == expected
    assert [slot.num_closes for slot in sampler.held] == [1, 1]


def test_a_grammar_holds_across_speculation_and_every_cut(tiny):
    grammar = json.dumps({"grammars": [{"lark_grammar": "start: /(the [ao] ){6}/"}]})
    job = make_job(tiny, "the a the o the a ", grammar=grammar, max_tokens=99, logprobs=1)
    expected = run_one(make_engine(tiny), job)
    assert (len(text_of(expected)), finish_of(expected)) == (36, ("stop", None))
    engine = make_engine(tiny, speculate=True)
    for cut in range(0, len(expected), 3):
        assert content_of(run_one(engine, job, expected[:cut])) == content_of(expected)
    assert engine.stats.accepted_draft_tokens > 0


def test_a_backlog_far_beyond_a_batch_drains_in_arrival_order(tiny):
    jobs = [make_job(tiny, [index], id=str(index), max_tokens=1) for index in range(200)]
    engine = make_engine(tiny)
    for job in jobs:
        engine.add(job)
    ended = [name for _ in range(25) for name, event in engine.step() if isinstance(event, Ended)]
    assert ended == [job.id for job in jobs]
    assert run_all(engine, []) == {}
