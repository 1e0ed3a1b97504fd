"""Grammars in the sampler. Here the EOS tokens are 0 and 2."""

import json
import threading

import numpy as np
import pytest

from tests.worker.sampling.bench import VOCAB, favouring, random_logits
from tokenmill.grammar import GrammarChecker, choice_grammar, json_grammar, regex_grammar
from tokenmill.params import SamplingParams
from tokenmill_worker.sampling.sampler import create_sampler

A, B, NEWLINE = 81, 82, 198
FLAG = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def padded(twin):
    """A model with more ids than its tokenizer."""
    return twin.resized(49_152 + 77)


def test_json_ends_although_whitespace_and_padding_are_favoured(padded):
    size = padded.card.vocab_size
    bias = {NEWLINE: 100.0, size - 1: 100.0}
    logits = random_logits(1, 24, size)
    tokens = padded.generate(logits, grammar=json_grammar(FLAG), logit_bias=bias)
    assert NEWLINE in tokens
    assert tokens[-1] in (0, 2)
    text = padded.card.tokenizer.decode(tokens, skip_special_tokens=True)
    assert json.loads(text) in ({"ok": True}, {"ok": False})
    assert size - 1 not in tokens


@pytest.mark.parametrize("eos", [0, 2])
def test_any_eos_ends_a_grammar_and_only_eos_follows(bench, eos):
    request = {"grammar": regex_grammar("a+"), "ignore_eos": True, "temperature": 0}
    logits = [favouring(eos, B), favouring(B, eos), favouring(A, 2 - eos)]
    assert bench.generate(logits, **request) == [A, eos, 2 - eos]


def test_min_tokens_extends_a_grammar_as_far_as_it_can_go(bench):
    logits = [favouring(2, A)] * 4
    request = {"min_tokens": 3, "temperature": 0}
    assert bench.generate(logits, grammar=regex_grammar("a+"), **request) == [A, A, A, 2]
    assert bench.generate(logits[:2], grammar=regex_grammar("a"), **request) == [A, 2]


def test_choices_share_a_grammar_but_not_their_place_in_it(bench):
    request = {"grammar": choice_grammar(["a", "b"]), "temperature": 0}
    requests = [request, request | {"output": [A]}, request | {"allowed_token_ids": (B, 5)}]
    draws = bench.draw_each(favouring(5, A, 2), requests)
    assert [draw.token_id for draw in draws] == [A, 2, B]


def test_a_bad_grammar_or_replay_fails_its_own_row(twin):
    requests = [
        {"grammar": json_grammar({"type": "strng"})},
        {"grammar": regex_grammar("a"), "output": [B]},
        {"temperature": 0},
    ]
    invalid, strayed, draw = twin.draw_each(favouring(5), requests)
    assert (invalid.code, strayed.code, draw.token_id) == ("grammar_failed", "grammar_failed", 5)
    assert "Invalid type: strng" in invalid.message


def test_a_grammar_compiles_once_while_other_rows_go_on(twin, monkeypatch):
    release, compiled, real = threading.Event(), [], GrammarChecker.compile

    def compile_slowly(self, grammar):
        compiled.append(grammar)
        release.wait(30)
        return real(self, grammar)

    monkeypatch.setattr(GrammarChecker, "compile", compile_slowly)
    sampler = create_sampler(twin.card, kernels="torch")
    held = SamplingParams(max_tokens=1, seed=0, grammar=regex_grammar("b"))
    slots = [sampler.open(held, choice, [1]) for choice in range(3)]
    plain = sampler.open(SamplingParams(max_tokens=1, seed=0, temperature=0), 0, [1])
    assert sampler.sample(twin.tensor(favouring(5)), [0], [plain])[0].token_id == 5
    assert not any(slot.ready for slot in slots)
    release.set()
    draws = sampler.sample(twin.tensor(np.zeros(VOCAB)), [0, 0, 0], slots)
    assert [draw.token_id for draw in draws] == [B] * 3
    assert compiled == [held.grammar]
