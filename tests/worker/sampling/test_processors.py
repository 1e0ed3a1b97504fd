import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.worker.sampling.bench import VOCAB, favouring, random_logits
from tokenmill.errors import StartupError
from tokenmill_worker.sampling.sampler import create_sampler

NEWLINE = 198


def test_a_processor_runs_after_the_bias_and_cannot_lift_a_ban(bench):
    boosted = {"processors": {"boost": {"token_id": 9, "amount": 1.0}}, "temperature": 0}
    requests = [
        boosted | {"logit_bias": {4: 100}, "logprobs": 1},
        boosted | {"bad_words": ((9,),)},
        {"temperature": 0},
    ]
    draws = bench.draw_each(favouring(5), requests)
    assert [draw.token_id for draw in draws] == [9, 5, 5]
    assert draws[0].logprobs.top_ids == [5]


def test_a_faulty_processor_fails_only_the_guilty_rows(bench):
    innocent = {
        "processors": {"faulty": {"after": None}},
        "logprobs": 1,
        "logprobs_mode": "processed",
    }
    others = [{"faulty": {}}, {"faulty": {"nan": True}}, {"absent": {}}, {"boost": {}}]
    logits = random_logits(1)
    draw, *failures = bench.draw_each(logits, [innocent, *({"processors": p} for p in others)])
    assert draw == bench.draw(logits, **innocent)
    assert [failure.code for failure in failures] == [
        "processor_failed",
        "invalid_logits",
        "processor_missing",
        "processor_failed",
    ]
    assert "'faulty' failed: RuntimeError: broken on purpose" in failures[0].message
    assert "'absent'" in failures[2].message


def test_a_processor_that_cannot_start_stops_the_worker(card):
    with pytest.raises(StartupError, match="'unstartable' cannot start"):
        create_sampler(card, kernels="torch", processors=["tests.support.plugins:unstartable"])


def test_dry_breaks_a_loop(twin):
    request = {"temperature": 0, "prompt": [30]}
    logits = [favouring(40, 41)] * 6
    assert twin.generate(logits, **request) == [40] * 6
    assert twin.generate(logits, processors={"dry": {}}, **request) == [40, 40, 40, 40, 41, 40]


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([81, 82, 81, 82, NEWLINE]), min_size=1, max_size=30),
    st.integers(1, 3),
    st.sampled_from([0, 6]),
)
def test_dry_matches_its_definition(twin, tokens, allowed, window):
    seen, expected = tokens[-window:], np.zeros(VOCAB)
    for at, follower in enumerate(seen):
        for length in range(allowed, at + 1):
            if (
                seen[at - length : at] == seen[-length:]
                and NEWLINE not in seen[at - length : at + 1]
            ):
                expected[follower] = max(expected[follower], 0.5 * 1.25 ** (length - allowed))
    arguments = {"multiplier": 0.5, "base": 1.25, "allowed_length": allowed, "window": window}
    logprobs = twin.draw(
        np.zeros(VOCAB),
        prompt=tokens[:1],
        output=tokens[1:],
        processors={"dry": arguments},
        logprobs=VOCAB,
        logprobs_mode="processed",
    ).logprobs
    found = logprobs.top_logprobs[0] - np.array(logprobs.top_logprobs)
    np.testing.assert_allclose(found, expected[logprobs.top_ids], atol=1e-4)
