import pytest
import torch

from harness.scripted import NAN, RAISE, ScriptedModel, script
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
from tokenmill.jobs import Status
from tokenmill_worker.sampling.sampler import create_sampler


class Faulty(Recorder):
    """Passes the logits of each call, with its number, through `spoil`."""

    def __init__(self, card, spoil):
        super().__init__(ScriptedModel(card))
        self._spoil = spoil

    def forward(self, batch):
        logits = super().forward(batch)
        self._spoil(len(self.batches), logits)
        return logits


def raise_at(call, error):
    def spoil(number, _logits):
        if number == call:
            raise error

    return spoil


@pytest.mark.parametrize("params", [{}, {"max_tokens": 0}, {"prompt_logprobs": 0}, {"n": 3}])
@pytest.mark.parametrize(("directive", "code"), [(RAISE, "model_error"), (NAN, "invalid_logits")])
def test_a_bad_row_fails_its_job_alone(tiny, directive, code, params):
    good = [make_job(tiny, f"good {index}", id=str(index), n=2) for index in range(3)]
    bad = make_job(tiny, "fine", directive, id="bad", **params)
    logs = run_all(make_engine(tiny), [*good[:2], bad, good[2]])
    assert (logs["bad"][-1].status, logs["bad"][-1].code) == (Status.FAILED, code)
    for job in good:
        assert content_of(logs[job.id]) == content_of(run_one(make_engine(tiny), job))


@pytest.mark.parametrize("fault", ["raise", "nan"])
@pytest.mark.parametrize(("call", "cached"), [(1, 0), (2, 32), (3, 64)])
def test_only_sound_blocks_stay_in_the_prefix_cache(tiny, fault, call, cached):
    def fill_nan(number, logits):
        if number == call:
            logits.fill_(torch.nan)

    spoil = fill_nan if fault == "nan" else raise_at(call, RuntimeError("once"))
    engine = make_engine(tiny, Faulty(tiny, spoil), max_step_tokens=32)
    job = make_job(tiny, range(90))
    assert run_one(engine, job)[-1].status is Status.FAILED
    assert run_one(engine, job)[0].cached_tokens == cached


def test_a_batch_that_fails_only_as_a_whole_harms_nobody(tiny):
    jobs = [make_job(tiny, name, id=name) for name in "abc"]
    model = Faulty(tiny, raise_at(3, torch.OutOfMemoryError("CUDA out of memory")))
    assert run_all(make_engine(tiny, model), jobs) == run_all(make_engine(tiny), jobs)


@pytest.mark.parametrize(
    "error", [torch.AcceleratorError("gone"), RuntimeError("CUDA error: an illegal memory access")]
)
def test_a_broken_device_stops_the_engine(tiny, error):
    run = Run(make_engine(tiny, Faulty(tiny, raise_at(1, error)))).add(make_job(tiny, "a"))
    with pytest.raises(type(error)):
        run.step()


@pytest.mark.parametrize("position", range(4, 8))
def test_a_sampler_that_raises_among_drafts_fails_one_job(tiny, position):
    sampler = create_sampler(tiny)
    sample = sampler.sample

    def sample_or_raise(logits, rows, slots):
        if any(slot.position == position and slot.wants_raw_logprobs for slot in slots):
            raise ValueError("bad row")
        return sample(logits, rows, slots)

    sampler.sample = sample_or_raise
    prompt = script([65] * 11)
    jobs = [make_job(tiny, prompt, id="good"), make_job(tiny, prompt, id="bad", logprobs=0)]
    logs = run_all(make_engine(tiny, sampler=sampler, speculate=True), jobs)
    assert ids_of(logs["good"]) == [65] * 11 + [256]
    assert (len(ids_of(logs["bad"])), logs["bad"][-1].status) == (position, Status.FAILED)


@pytest.mark.parametrize(("length", "num_tokens"), [(33, 0), (32, 1), (28, 5)])
def test_a_sequence_larger_than_the_cache_fails_with_that_cause(tiny, length, num_tokens):
    engine = make_engine(tiny, ScriptedModel(tiny, num_blocks=2))
    logs = run_all(engine, [make_job(tiny, range(length)), make_job(tiny, "ok", id="small")])
    assert len(ids_of(logs["job"])) == num_tokens
    assert logs["job"][-1].code == "kv_cache_too_small"
    assert "33 tokens" in logs["job"][-1].message
    assert logs["small"][-1].status is Status.COMPLETED


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [([], "empty"), ([-1], "token id"), ([2**31], "token id"), ([1] * 513, "context holds 512")],
)
def test_an_impossible_prompt_fails_with_its_cause(tiny, prompt, cause):
    [ending] = run_one(make_engine(tiny), make_job(tiny, "fine", prompt))
    assert ending.status is Status.FAILED
    assert cause in ending.message
