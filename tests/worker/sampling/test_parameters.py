"""Everything that changes logits before the temperature, and the logprobs."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from tests.worker.sampling.bench import VOCAB, favouring, random_logits
from tokenmill.logprobs import LOWEST_LOGPROB
from tokenmill_worker.sampling.interface import Draw, RowFailure


def test_bias_and_penalties_apply_in_order_to_the_right_tokens(bench):
    logits = np.full(VOCAB, -30, np.float32)
    logits[10:16] = [4, -1, 3, 2, -0.5, 1]
    draw = bench.draw(
        logits,
        prompt=[10, 11, 10, *range(100, 400)],
        output=[12, 12, 12, 14],
        logit_bias={14: 2.5, 15: 0.25},
        repetition_penalty=2.0,
        presence_penalty=0.5,
        frequency_penalty=0.25,
        temperature=0,
        logprobs=6,
        logprobs_mode="processed",
    )
    edited = {10: 2, 13: 2, 15: 1.25, 12: 1.5 - 0.75 - 0.5, 14: 1 - 0.25 - 0.5, 11: -2}
    assert draw.logprobs.top_ids == list(edited)
    assert draw.logprobs.top_logprobs == pytest.approx(log_softmax([*edited.values()]), abs=1e-5)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_openai_penalties_spare_the_prompt(bench, penalty):
    tokens = bench.generate([favouring(5, 6)] * 2, prompt=[5], temperature=0, **{penalty: 1.5})
    assert tokens == [5, 6]


def test_allowed_ids_outrank_a_bias(bench):
    request = {"allowed_token_ids": (31, 32, VOCAB - 1), "logit_bias": {7: 100}, "temperature": 0}
    assert bench.draw(favouring(7, VOCAB - 1, 31), **request).token_id == VOCAB - 1


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_min_tokens_holds_back_every_stop_token_and_then_restores_its_bias(bench, ignore_eos):
    request = {"min_tokens": 2, "stop_token_ids": (9,), "logit_bias": {9: 5}, "temperature": 0}
    tokens = bench.generate([favouring(2, 0, 9, 50)] * 3, ignore_eos=ignore_eos, **request)
    assert tokens == [50, 50, 9]


def test_bad_words_cannot_be_completed_by_the_output(bench):
    request = {"bad_words": ((4,), (5, 5, 5), (6, 5), (6, 6)), "prompt": [6], "temperature": 0}
    assert bench.generate([favouring(4, 5, 6, 7)] * 5, **request) == [5, 5, 6, 7, 5]


def test_raw_logprobs_ignore_every_edit_and_only_rows_that_ask_have_them(bench):
    logits = random_logits(5)
    exact, ranking = log_softmax(logits.astype(np.float64)), np.argsort(-logits).tolist()
    forced = {"logit_bias": {ranking[3]: 100}, "allowed_token_ids": (1, ranking[3])}
    requests = [{}, {"logprobs": 5, "temperature": 0.3} | forced, {"logprobs": 0}]
    plain, five, bare = bench.draw_each(logits, requests)
    assert plain.logprobs is None
    assert (five.token_id, five.logprobs.rank, five.logprobs.top_ids) == (
        ranking[3],
        4,
        ranking[:5],
    )
    assert five.logprobs.top_logprobs == pytest.approx(exact[ranking[:5]], abs=2e-6)
    assert five.logprobs.logprob == five.logprobs.top_logprobs[3]
    assert (bare.token_id, bare.logprobs.top_ids) == (plain.token_id, [])
    assert bare.logprobs.logprob == pytest.approx(exact[bare.token_id], abs=2e-6)


def test_impossible_alternatives_are_finite(bench):
    request = {"allowed_token_ids": (1,), "logprobs": 4, "logprobs_mode": "processed"}
    logprobs = bench.draw(random_logits(6), **request).logprobs
    assert logprobs.top_ids == [1, 0, 2, 3]
    assert logprobs.top_logprobs == [0.0, *[LOWEST_LOGPROB] * 3]


def test_scores_equal_the_logprobs_of_a_draw_and_leave_the_logits_alone(bench):
    logits = random_logits(7, 2, VOCAB)
    logits[1, 8] = -np.inf
    draw, tensor = bench.draw(logits[0], logprobs=2), bench.tensor(logits)
    first, second = bench.sampler.score(tensor, [draw.token_id, 8], 2)
    assert first == draw.logprobs
    assert (second.logprob, second.rank) == (LOWEST_LOGPROB, VOCAB)
    assert torch.equal(tensor, bench.tensor(logits))
    assert bench.sampler.score(tensor, [], 2) == []
    assert bench.sampler.score(tensor, [1, VOCAB], 2).code == "invalid_token"
    tensor[1, 0] = np.nan
    assert bench.sampler.score(tensor, [1, 1], 0).code == "invalid_logits"


def test_rows_that_are_not_named_are_left_alone(bench):
    logits = bench.tensor(random_logits(8, 3, VOCAB))
    before = logits.clone()
    slot = bench.open(allowed_token_ids=(3, 4), logit_bias={4: 100})
    assert bench.sampler.sample(logits, [1], [slot]) == [Draw(4, None)]
    assert torch.equal(logits[::2], before[::2])
    with pytest.raises(ValueError, match="do not hold rows 3 to 3"):
        bench.sampler.sample(logits, [3], [slot])


def test_each_fault_fails_its_own_row(bench):
    faults = [
        ("invalid_logits", np.nan, {}),
        ("invalid_logits", np.inf, {"temperature": 0}),
        ("invalid_logits", np.nan, {"allowed_token_ids": (3,), "logprobs": 1}),
        ("no_token_allowed", 0, {"allowed_token_ids": (3,), "bad_words": ((3,),)}),
        ("no_token_allowed", 0, {"allowed_token_ids": ()}),
        ("invalid_parameters", 0, {"logit_bias": {VOCAB: 1}}),
        ("invalid_parameters", 0, {"stop_token_ids": (-1,)}),
        ("invalid_parameters", 0, {"repetition_penalty": 2.0, "prompt": [VOCAB]}),
        ("invalid_parameters", 0, {"top_p": np.nan}),
        ("invalid_token", 0, {"output": [VOCAB], "presence_penalty": 1.0}),
    ]
    logits = random_logits(9, len(faults) + 1, VOCAB)
    logits[:-1, -1] = [value for _, value, _ in faults]
    healthy = {"seed": 4, "logprobs": 2}
    *failures, draw = bench.draw_each(logits, [*(request for _, _, request in faults), healthy])
    assert all(isinstance(failure, RowFailure) for failure in failures)
    assert [failure.code for failure in failures] == [code for code, _, _ in faults]
    assert draw == bench.draw(logits[-1], **healthy)


def test_replay_continues_exactly_as_the_live_choice_did(bench):
    request = {
        "seed": 11,
        "prompt": [20, 21, 22, 20, 21],
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.3,
        "bad_words": ((20, 20), (21, 22)),
        "min_tokens": 3,
        "processors": {"dry": {"allowed_length": 1}},
        "logprobs": 1,
        "logprobs_mode": "processed",
    }
    logits = random_logits(10, 6, VOCAB, spread=1)
    logits[:, 20:23] += 12
    slot, live = bench.open(**request), []
    for row in logits:
        live += bench.sample(row, [slot])
        slot.advance(live[-1].token_id)
    slot.close()
    logged = [draw.token_id for draw in live]
    resumed = [request | {"output": logged[:cut]} for cut in range(len(live))]
    assert bench.draw_each(logits, resumed) == live


def test_a_reused_slot_keeps_nothing_and_closing_twice_frees_it_once(bench):
    slot = bench.open(logit_bias={3: 100}, temperature=0)
    assert bench.sample(favouring(8), [slot]) == [Draw(3, None)]
    slot.close()
    slot.close()
    requests = [{"temperature": 0}, {"temperature": 0, "logit_bias": {4: 100}}]
    assert bench.draw_each(favouring(8), requests) == [Draw(8, None), Draw(4, None)]
