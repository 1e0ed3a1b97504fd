"""The filters, the draw and the random stream."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from tests.worker.sampling.bench import (
    VOCAB,
    Bench,
    assert_alike,
    exact_distribution,
    favouring,
    random_logits,
)
from tokenmill_worker.kernels.reference.sampling import philox
from tokenmill_worker.sampling.sampler import tuned_kernels

SHAPES = {
    "normal": lambda logits: logits,
    "flat": lambda logits: logits / 30,
    "tied": lambda logits: np.round(logits / 3),  # with zeros of both signs
    "equal": lambda logits: np.full_like(logits, -2.5),
    "rising": np.sort,
    "few lanes": lambda logits: logits + 20 * (np.arange(len(logits)) % 256 < 99),
    "sparse": lambda logits: np.where(logits > 6, logits, -np.inf),
}
FILTERS = [
    {},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.95},
    {"temperature": 1.7, "top_p": 0.9},
    {"temperature": 0.5, "min_p": 0.02},
    {"temperature": 2.0, "min_p": 0.01, "top_k": 500, "top_p": 0.8},
    {"top_k": 100},
]


def test_philox_gives_the_published_answers():
    assert philox((0, 0), (0, 0, 0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    digits_of_pi = (0xA4093822, 0x299F31D0), (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)
    assert philox(*digits_of_pi) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_the_exact_distribution(bench, backend, filters):
    if backend == "interpreted" and filters != FILTERS[1]:
        pytest.skip("the interpreter is slow, and other tests hold it to the twin's very tokens")
    count = {"interpreted": 48, "torch": 1200}.get(backend, 6000)
    logits = random_logits(1, spread=2)
    # The seed, the choice and the position each give a third of the variety.
    requests = [{"seed": i << 31} for i in range(count // 3)]
    requests += [{"choice": i + 1} for i in range(count // 3)]
    drawn = [d.token_id for d in bench.draw_each(logits, [r | filters for r in requests])]
    drawn += bench.generate([logits] * (count // 3), seed=2**64 - 1, **filters)

    expected = exact_distribution(logits, **filters) * count
    observed = np.bincount(drawn, minlength=VOCAB)
    assert not observed[expected == 0].any()
    ranking = np.argsort(-expected)[: np.count_nonzero(expected)]
    ahead = np.cumsum(expected[ranking]) - expected[ranking]
    _, cells = np.unique(np.minimum(ahead, count - 10) // 10, return_inverse=True)
    pooled = [np.bincount(cells, counts[ranking]) for counts in (observed, expected)]
    assert len(pooled[0]) >= 4
    assert chisquare(*pooled).pvalue > 1e-3


@pytest.mark.parametrize("shape", SHAPES)
def test_filters_are_exact_and_every_backend_draws_the_twins_token(bench, backend, twin, shape):
    logits = SHAPES[shape](random_logits(2)).astype(np.float32)
    listed, cases = VOCAB, FILTERS
    if backend == "interpreted":  # slow, so the shapes take turns at the filters
        listed, cases = 2, FILTERS[list(SHAPES).index(shape) % 2 :: 2]
    shared = {"logprobs": listed, "logprobs_mode": "processed"}
    requests = [f | shared | {"seed": 2**63 + i, "choice": i} for i, f in enumerate(cases)]
    draws = bench.draw_each(logits, requests)
    for filters, draw, wanted in zip(cases, draws, twin.draw_each(logits, requests), strict=True):
        assert_alike(draw, wanted)
        exact = exact_distribution(logits, **filters)
        assert np.exp(draw.logprobs.logprob) == pytest.approx(exact[draw.token_id], rel=1e-4)
        listed_shares = np.exp(draw.logprobs.top_logprobs)
        np.testing.assert_allclose(listed_shares, exact[draw.logprobs.top_ids], rtol=1e-4)


def test_extreme_parameters_give_the_greedy_token_and_harm_no_neighbour(bench):
    logits = random_logits(3)
    logits[[300, 44, 650]] = logits.max() + 0.5
    extremes = [{"temperature": value} for value in (0, 1e-4, 1e-40, 1e-300)]
    extremes += [{"top_p": 1e-9}, {"top_p": 1e-300}, {"top_k": 1, "temperature": 1e300}]
    neighbour = {"seed": 9, "temperature": 3.0}
    *draws, last = bench.draw_each(logits, [*extremes, neighbour])
    assert [draw.token_id for draw in draws] == [44] * len(extremes)
    assert last == bench.draw(logits, **neighbour)


def test_the_best_token_survives_min_p_of_one(bench):
    assert bench.draw(favouring(VOCAB - 1), min_p=1.0).token_id == VOCAB - 1


def test_top_p_stops_as_soon_as_it_is_reached(bench):
    logits = np.full(VOCAB, -np.inf)
    logits[[9, 200, 400, 700]] = 1.0
    draw = bench.draw(logits, top_p=0.5, logprobs=3, logprobs_mode="processed")
    assert draw.logprobs.top_ids == [9, 200, 400]
    assert draw.logprobs.top_logprobs == pytest.approx([np.log(0.5), np.log(0.5), -9999])


@pytest.mark.parametrize("vocab_size", [5, 50_257])
def test_other_vocabularies_agree_with_the_twin(bench, backend, twin, vocab_size):
    requests = [f | {"logprobs": 6, "seed": i} for i, f in enumerate(FILTERS)]
    if backend == "interpreted":  # with the block size that a card uses
        bench = Bench(bench.card, type(bench.kernels)("cpu"))
        requests = requests[1:3]
    logits = random_logits(4, len(requests), vocab_size)
    draws, expected = (b.resized(vocab_size).draw_each(logits, requests) for b in (bench, twin))
    for draw, wanted in zip(draws, expected, strict=True):
        assert_alike(draw, wanted)


def test_the_best_tokens_are_found_in_every_block_of_a_long_row(bench, backend, twin):
    block = 256 if backend == "interpreted" else 4096
    logits = random_logits(5, 33 * block + 1, spread=1)
    logits[[0, 31 * block + 7, 32 * block + 7, 33 * block]] = [9, 9.5, 10, 8.5]
    request = {"top_k": 4, "logprobs": 5, "logprobs_mode": "processed"}
    assert_alike(*(b.resized(len(logits)).draw(logits, **request) for b in (bench, twin)))


@pytest.fixture(scope="module")
def threaded(small_card):
    return [Bench(small_card, tuned_kernels("cpu", threads)) for threads in (1, 3)]


_TOKEN = st.integers(0, VOCAB - 1)
_REQUEST = st.fixed_dictionaries(
    {"seed": st.integers(0, 2**64 - 1), "choice": st.integers(0, 127)},
    optional={
        "temperature": st.sampled_from([0, 0.01, 0.7, 1.3, 50, 1e300]),
        "top_k": st.integers(0, 2 * VOCAB),
        "top_p": st.floats(1e-9, 0.999),
        "min_p": st.floats(0, 1),
        "repetition_penalty": st.sampled_from([1e-300, 0.5, 1.3, 1e300]),
        "presence_penalty": st.floats(-2, 2),
        "frequency_penalty": st.floats(-2, 2),
        "logit_bias": st.dictionaries(_TOKEN, st.floats(-100, 100), max_size=4),
        "allowed_token_ids": st.lists(_TOKEN, max_size=30).map(tuple),
        "min_tokens": st.integers(0, 5),
        "output": st.lists(_TOKEN, max_size=8),
        "logprobs": st.integers(0, 20),
        "logprobs_mode": st.just("processed"),
    },
)


@settings(max_examples=60)
@given(st.lists(_REQUEST, min_size=1, max_size=12), st.sampled_from(list(SHAPES)))
def test_cpu_rows_have_the_same_bits_in_any_batch_and_on_any_threads(
    threaded, twin, requests, shape
):
    rows = [SHAPES[shape](random_logits(request["seed"])) for request in requests]
    alone = [threaded[0].draw(row, **request) for row, request in zip(rows, requests, strict=True)]
    assert threaded[1].draw_each(np.array(rows), requests) == alone
    for draw, wanted in zip(alone, twin.draw_each(np.array(rows), requests), strict=True):
        assert_alike(draw, wanted)
