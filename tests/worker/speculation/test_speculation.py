import random

from hypothesis import given
from hypothesis import strategies as st

from harness.scripted import ScriptedModel, script_text
from tests.worker.engine.driver import Recorder, make_engine, make_job, run_all, run_one, text_of
from tokenmill_worker.speculation.propose import NgramProposer

PASSAGE = (
    "The miller rose before dawn, opened the sluice, and listened while the great wheel began to "
    "turn. By noon four carts had come down from the hill farms, each heavier than the last, and "
    "the loft was so thick with flour that his daughter wrote her name on every beam."
)


def follow(prompt, output):
    """Plays an engine whose model says `output`. Returns its steps and its wasted drafts."""
    tokens, remaining = list(prompt), list(output)
    proposer = NgramProposer(tokens)
    num_steps = num_wasted = 0
    while remaining:
        drafts = proposer.propose(len(remaining) - 1)
        wrong = (index for index, draft in enumerate(drafts) if draft != remaining[index])
        num_accepted = next(wrong, len(drafts))
        tokens += remaining[: num_accepted + 1]
        del remaining[: num_accepted + 1]
        if drafts:
            proposer.record(len(drafts), num_accepted)
        num_steps += 1
        num_wasted += len(drafts) - num_accepted
    return num_steps, num_wasted


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), max_size=15))
def test_the_incremental_index_finds_what_a_search_finds(additions):
    tokens = []
    proposer = NgramProposer(tokens)
    for addition in additions:
        tokens += addition
        followers = [
            (tokens[position],)
            for size in (3, 6)
            for position in range(size, len(tokens))
            if tokens[position - size : position] == tokens[-size:]
        ]
        assert proposer.propose(1) == (followers[-1] if followers else ())


def test_drafts_grow_while_a_passage_is_copied():
    num_steps, num_wasted = follow(range(200), range(200))
    assert num_steps < 25
    assert num_wasted == 0


def test_a_short_loop_gives_long_drafts():
    assert follow([1, 2] * 3, [1, 2] * 60)[0] < 15


def test_drafts_back_off_while_they_are_wrong():
    noise = random.Random(0).choices(range(12), k=20_000)
    assert follow(noise[:-1000], noise[-1000:])[1] < 400  # two for every token without a pause


def test_a_copy_takes_a_fraction_of_the_steps_and_stops_inside_a_draft(card):
    job = make_job(
        card, PASSAGE + script_text(PASSAGE), max_tokens=99, stop=("her na",), logprobs=1
    )
    plain, drafting = (make_engine(card, max_step_tokens=999, speculate=on) for on in (False, True))
    log = run_one(drafting, job)
    assert log == run_one(plain, job)
    assert text_of(log) == PASSAGE.partition("her na")[0]
    assert drafting.stats.steps * 4 < plain.stats.steps
    assert drafting.stats.logprob_rows == plain.stats.logprob_rows


def test_a_busy_step_carries_no_drafts(card):
    model = Recorder(ScriptedModel(card))
    engine = make_engine(card, model, max_batch=16, max_step_tokens=256, speculate=True)
    params = {"temperature": 0, "logit_bias": {5: 100}, "max_tokens": 6}
    run_all(engine, [make_job(card, [5] * 8, id=str(index), **params) for index in range(16)])
    assert [len(batch.token_ids) for batch in model.batches] == [128] + [16] * 5
    run_one(engine, make_job(card, [5] * 8, **params))
    assert engine.stats.accepted_draft_tokens > 0
