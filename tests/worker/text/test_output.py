import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders

from harness.scripted import script, script_text
from tests.support import APPLE, EOS, GARDEN
from tests.worker.engine.driver import (
    finish_of,
    ids_of,
    make_engine,
    make_job,
    run_one,
    text_of,
    tokens_of,
)
from tokenmill.params import SamplingParams
from tokenmill.tokenizer import Tokenizer
from tokenmill_worker.text.output import Output, OutputRules

FORCE_APPLE = {"temperature": 0, "logit_bias": {APPLE: 100}}


def generate(card, prompt, **params):
    return run_one(make_engine(card), make_job(card, prompt, **params))


def new_output(tokenizer, max_tokens, **params):
    rules = OutputRules(SamplingParams(max_tokens=0, seed=0, **params), tokenizer, frozenset())
    return Output(rules, 0, max_tokens)


def test_a_split_character_is_released_by_its_last_token(card):
    log = generate(card, script([81, 44846, 120, 30866, 126, 136, 278]))
    assert [token.text for token in tokens_of(log)] == ["a", "", "雪", " ", "", "鱻", " b", ""]


def test_each_piece_of_an_emoji_has_its_logprobs_and_so_has_eos(card):
    log = generate(card, script([10813, 116, 228]), logprobs=2, stop=("never",))
    assert [token.logprobs.top_ids[0] for token in tokens_of(log)] == [10813, 116, 228, EOS]
    assert (text_of(log), finish_of(log)) == ("🦊", ("stop", None))


def test_a_character_cut_short_is_dropped_and_a_stray_byte_is_replaced(card):
    assert text_of(generate(card, script([81, 10813, 116, 228]), max_tokens=3)) == "a"
    assert text_of(generate(card, script([81, 228, 81]))) == "a\ufffda"


def test_no_space_is_tidied(card):
    assert text_of(generate(card, script([3297, 339, 536, 304, 982, 1673]))) == " , I do n't ."


def test_sentencepiece_keeps_its_spaces_and_joins_its_bytes():
    pieces = ["a", "▁,", "▁I", "▁do", "▁n", "'t", "▁.", "<0xE9>", "<0x9B>", "<0xAA>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    output = new_output(Tokenizer(backend.to_str()), 99)
    texts = [output.push(token_id) for token_id in range(1, 10)]
    assert texts == [" ,", " I", " do", " n", "'t", " .", "", "", "雪"]


@pytest.mark.parametrize("max_tokens", [2, 9])
def test_a_stop_string_spans_tokens_and_beats_length(card, max_tokens):
    log = generate(card, "x", stop=("le app",), max_tokens=max_tokens, **FORCE_APPLE)
    assert [token.text for token in tokens_of(log)] == [" app", ""]
    assert finish_of(log) == ("stop", "le app")


def test_held_text_is_released_at_the_length_limit(card):
    log = generate(card, "x", stop=(" apple pie",), max_tokens=3, **FORCE_APPLE)
    assert [token.text for token in tokens_of(log)] == ["", " apple", " apple apple"]
    assert finish_of(log) == ("length", None)


def test_held_text_is_released_by_eos(card):
    log = generate(card, script([APPLE]), stop=(" apple pie",))
    assert [token.text for token in tokens_of(log)] == ["", " apple"]


def test_stop_strings_wait_for_min_tokens(card):
    log = generate(card, "x", stop=("pp",), min_tokens=2, **FORCE_APPLE)
    assert text_of(log) == " apple apple a"


@pytest.mark.parametrize(("include", "text"), [(False, " apple"), (True, " apple garden")])
def test_a_stop_token_is_logged_and_shows_only_if_included(card, include, text):
    prompt = script([APPLE, GARDEN, APPLE])
    log = generate(card, prompt, stop_token_ids=(GARDEN,), include_stop_str_in_output=include)
    assert (ids_of(log), text_of(log), finish_of(log)) == ([APPLE, GARDEN], text, ("stop", GARDEN))


@pytest.mark.parametrize(("skip", "text"), [(True, "hihi"), (False, "hi<|im_end|>hi")])
def test_an_ignored_eos_is_a_special_token_like_any_other(card, skip, text):
    prompt = script_text("hi")
    log = generate(card, prompt, ignore_eos=True, skip_special_tokens=skip, max_tokens=3)
    assert (text_of(log), finish_of(log)) == (text, ("length", None))


class Pieces:
    """A tokenizer whose ids index the given pieces."""

    special_ids = frozenset()

    def __init__(self, pieces):
        self.token_bytes = pieces.__getitem__


def first_stop(text, stops):
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            return end, max(matches, key=len)
    return len(text), None


@settings(max_examples=400)
@given(
    text=st.text("ab雪", min_size=1, max_size=20),
    stops=st.lists(st.text("ab雪", min_size=1, max_size=6), max_size=4),
    width=st.integers(1, 7),
    include=st.booleans(),
)
def test_stops_match_a_plain_search_and_hold_back_no_more_than_they_must(
    text, stops, width, include
):
    data = text.encode()
    pieces = [data[start : start + width] for start in range(0, len(data), width)]
    output = new_output(
        Pieces(pieces), len(pieces), stop=tuple(stops), include_stop_str_in_output=include
    )
    released = ""
    while not output.finished:
        released += output.push(len(output.token_ids))
        seen = data[: width * len(output.token_ids)].decode(errors="ignore")
        risky = [i for i in range(len(seen)) if any(s.startswith(seen[i:]) for s in stops)]
        assert output.finished or released == seen[: min(risky, default=len(seen))]
    end, stop = first_stop(text, stops)
    assert released == text[: end if include or stop is None else end - len(stop)]
    assert output.finished.stop == stop


def test_many_long_stops_that_nearly_match():
    stops = tuple("a" * 999 + chr(0x100 + index) for index in range(64))
    output = new_output(Pieces([b"aaaa", "\u0120".encode()]), 999, stop=stops)
    text = "".join(output.push(token_id) for token_id in [0] * 300 + [1])
    assert (text, output.finished.stop) == ("a" * 201, stops[0x20])
