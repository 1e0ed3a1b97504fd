"""What a choice draws through an attached engine, from its start and from any point of its log."""

import json
import re
from collections import Counter
from random import Random

import jsonschema
import numpy as np
import pytest
from scipy.stats import chisquare

from harness.stand_ins.options import Flaw
from tests.engines.requests import SCHEMA
from tests.worker.attached.rig import Server, attached_to, greedy_reply, run_one
from tests.worker.engine.driver import finish_of, ids_of, make_job, text_of, tokens_of
from tokenmill.events import Finished, Prefilled
from tokenmill.grammar import choice_grammar, json_grammar, regex_grammar

PROMPT = list(range(500, 520))


@pytest.fixture(scope="module", params=["vllm", "sglang", "trtllm"])
def any_engine(request, card):
    with Server(card, request.param) as server, attached_to(server) as engine:
        yield server, engine


@pytest.fixture(scope="module")
def vllm(card):
    with Server(card) as server, attached_to(server) as engine:
        yield server, engine


def random_rules(random, model):
    palette, plain = model.palette.tolist(), model.greedy(PROMPT, 6)
    options = {
        "frequency_penalty": random.uniform(-0.5, 2),
        "presence_penalty": random.uniform(-0.5, 2),
        "logit_bias": {each: random.uniform(-2, 2) for each in random.sample(palette, 5)},
        "allowed_token_ids": tuple(random.sample(palette, 12)),
        "bad_words": ((plain[0],), tuple(plain[1:3]), *((a, b) for a in palette for b in plain)),
        "min_tokens": random.randint(1, 12),
        "stop_token_ids": tuple(random.sample(palette, 3)),
    }
    return dict(random.sample(sorted(options.items()), random.randint(1, 4)))


@pytest.mark.parametrize("seed", range(6))
def test_greedy_replies_follow_the_rules_wherever_they_resume(any_engine, card, seed):
    (server, engine), random = any_engine, Random(seed)
    model = server.stand_in.model
    job = make_job(card, PROMPT, temperature=0, max_tokens=20, **random_rules(random, model))
    expected, log = greedy_reply(model, card, PROMPT, job.params), run_one(engine, job)
    assert ids_of(log) == expected
    resumed = run_one(engine, job, log[: random.randrange(1, len(log))])
    assert (ids_of(resumed), text_of(resumed)) == (expected, text_of(log))


@pytest.mark.parametrize("pattern", ["[a-z]{40}", "[A-Z ]{40}", "[^ a-z]{30}", "[0-9]{3}水[0-9]"])
def test_corrections_find_the_best_legal_token(any_engine, card, pattern):
    """The masks are long, middling, nearly full and short."""
    server, engine = any_engine
    job = make_job(card, PROMPT, temperature=0, max_tokens=5, grammar=regex_grammar(pattern))
    expected = greedy_reply(server.stand_in.model, card, PROMPT, job.params)
    log = run_one(engine, job)
    assert ids_of(log) == ids_of(run_one(engine, job, log[:2])) == expected


def test_a_schema_holds_from_every_point_of_its_log(vllm, card):
    job = make_job(card, PROMPT, max_tokens=200, grammar=json_grammar(SCHEMA))
    log = run_one(vllm[1], job)
    for cut in range(0, len(log), 7):
        resumed = run_one(vllm[1], job, log[:cut])
        jsonschema.validate(json.loads(text_of(resumed)), SCHEMA)
        assert finish_of(resumed) == ("stop", None)


def test_only_a_first_call_carries_the_grammar_and_not_a_deep_one(vllm, card):
    def grammars(grammar, cut=0):
        job = make_job(card, PROMPT, temperature=0, grammar=grammar)
        log = run_one(engine, job)[:cut]
        server.stand_in.bodies.clear()
        run_one(engine, job, log)
        return [bool(body["structured_outputs"]) for body in server.stand_in.bodies]

    server, engine = vllm
    assert grammars(regex_grammar("[0-9]{5}")) == [True]
    assert set(grammars(regex_grammar("[0-9]{5}"), cut=2)) == {False}
    assert set(grammars(regex_grammar("[0-9]{5}|" + "[x]" * 1001))) == {False}


def test_an_engine_that_fails_with_a_grammar_goes_without(vllm, card):
    server, engine = vllm
    server.stand_in.fail_in_stream()
    job = make_job(card, PROMPT, grammar=regex_grammar("[0-9]{5}"))
    assert re.fullmatch("[0-9]{5}", text_of(run_one(engine, job)))


def test_text_that_a_grammar_dictates_takes_no_calls(vllm, card):
    server, engine = vllm
    text = "The miller opens the sluice, and the wheel begins to turn."
    job = make_job(card, PROMPT, max_tokens=40, grammar=choice_grammar([text]))
    log = run_one(engine, job)
    server.stand_in.bodies.clear()
    assert text_of(run_one(engine, job, log[:2])) == text
    assert len(server.stand_in.bodies) == 1


def test_corrections_keep_the_distribution(vllm, card):
    server, engine = vllm
    legal = [card.tokenizer.token_id(digit) for digit in "0158"]
    grammar = regex_grammar("[0158]")
    job = make_job(card, PROMPT, n=400, max_tokens=1, min_tokens=1, grammar=grammar)
    log = run_one(engine, job)
    counts = Counter(ids_of(log, choice)[0] for choice in range(400))
    shares = np.exp(server.stand_in.model.logits(PROMPT)[legal])
    assert chisquare([counts[each] for each in legal], 400 * shares / shares.sum()).pvalue > 0.001


def test_rules_hold_on_an_engine_that_takes_no_bias(card):
    with Server(card, flaws={Flaw.NO_BIAS}) as server, attached_to(server) as engine:
        model = server.stand_in.model
        stops = tuple(model.greedy(PROMPT, 1))
        job = make_job(
            card, PROMPT, temperature=0, max_tokens=3, min_tokens=1, stop_token_ids=stops
        )
        assert ids_of(run_one(engine, job)) == greedy_reply(model, card, PROMPT, job.params)


def test_rules_that_leave_no_token_fail_the_job(vllm, card):
    job = make_job(card, PROMPT, allowed_token_ids=(600,), bad_words=((600, 600),))
    assert run_one(vllm[1], job)[-1].code == "no_token_allowed"


def test_a_seed_is_sent_only_if_the_client_chose_it(vllm, card):
    server, engine = vllm
    server.stand_in.bodies.clear()
    run_one(engine, make_job(card, PROMPT, seed=7, is_seed_drawn=True))
    log = run_one(engine, make_job(card, PROMPT, seed=7, n=2))
    seeds = [body["seed"] for body in server.stand_in.bodies]
    assert seeds[:2] == [None, 7] and seeds[2] not in (None, 7)
    assert ids_of(log, 0) != ids_of(log, 1)


def test_logprobs_are_raw_also_for_a_corrected_token(vllm, card):
    server, engine = vllm
    grammar = regex_grammar("[0-9]{4}")
    job = make_job(card, PROMPT, logprobs=2, prompt_logprobs=1, grammar=grammar, temperature=0.5)
    log = run_one(engine, job)
    ids, entries = PROMPT + ids_of(log), log[0].logprobs + [t.logprobs for t in tokens_of(log)]
    expected = [server.stand_in.model.logprobs(ids[:n])[ids[n]] for n in range(1, len(ids))]
    assert [entry.logprob for entry in entries] == pytest.approx(expected)


def test_a_job_of_no_tokens_makes_no_call(vllm, card):
    server, engine = vllm
    server.stand_in.bodies.clear()
    log = run_one(engine, make_job(card, PROMPT, max_tokens=0))
    assert log[:2] == [Prefilled(0, 0), Finished(0, "length")] and not server.stand_in.bodies


def test_cached_tokens_are_counted_once_and_within_a_tenant(card):
    def cached(tenant):
        log = run_one(engine, make_job(card, range(500, 628), n=3, tenant=tenant))
        return sum(each.cached_tokens for each in log if isinstance(each, Prefilled | Finished))

    for name in ("vllm", "sglang"):
        with Server(card, name) as server, attached_to(server) as engine:
            assert cached("a") == 0 and 64 < cached("a") <= 128 and cached("b") == 0
