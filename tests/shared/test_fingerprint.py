import hashlib
import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.checkpoints import BASE_CONFIG, make_checkpoint
from tokenmill.catalog import open_model
from tokenmill.fingerprint import fingerprint
from tokenmill.tokenizer import Tokenizer

CONFIG = BASE_CONFIG | {
    "model_type": "llama",
    "dtype": "bfloat16",
    "rope_theta": 10000.0,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    "text_config": {"head_dim": 8, "sliding_window": None},
}
BPE = {
    "type": "BPE",
    "vocab": {"a": 0, "b": 1, "é": 2, "ab": 3, "bé": 4},
    "merges": [["a", "b"], ["b", "é"]],
    "ignore_merges": False,
}
TOKENIZER = {"version": "1.0", "added_tokens": [], "normalizer": None, "model": BPE}
BOOKKEEPING = ["transformers_version", "_name_or_path", "_commit_hash", "use_cache", "attn_pdrop"]

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)
notes = st.dictionaries(st.sampled_from(BOOKKEEPING), values)


def of(config=CONFIG, tokenizer=TOKENIZER):
    return fingerprint(config, json.dumps(tokenizer))


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


def shuffled(value, random):
    if not isinstance(value, dict):
        return value
    return {key: shuffled(value[key], random) for key in random.sample(list(value), len(value))}


def test_copies_that_differ_in_the_version_of_transformers_match(tmp_path):
    old, new = (
        open_model(str(make_checkpoint(tmp_path / version, transformers_version=version)))
        for version in ("4.46.0", "5.1.0")
    )
    assert old.fingerprint == new.fingerprint
    assert old.exact_fingerprint != new.exact_fingerprint


def test_the_exact_fingerprint_is_that_of_release_1(tmp_path):
    card = open_model(str(make_checkpoint(tmp_path, transformers_version="4.46.0")))
    config = json.loads((tmp_path / "config.json").read_text())
    text = json.dumps(config, sort_keys=True) + (tmp_path / "tokenizer.json").read_text("utf-8")
    assert card.exact_fingerprint == hashlib.sha256(text.encode()).hexdigest()[:16]


def test_the_formula_that_stored_jobs_rely_on_stays():
    assert of() == "48373cda2887a7a1"


@given(notes, notes)
def test_bookkeeping_makes_no_difference(outer, inner):
    assert of(CONFIG | outer | {"text_config": CONFIG["text_config"] | inner}) == of()


@given(st.randoms(), st.sampled_from([None, 0, 2, "\t"]), st.booleans())
def test_key_order_whitespace_and_escapes_make_no_difference(random, indent, ensure_ascii):
    text = json.dumps(shuffled(TOKENIZER, random), indent=indent, ensure_ascii=ensure_ascii)
    assert fingerprint(shuffled(CONFIG, random), text) == of()


@given(st.sampled_from([*CONFIG, "architectures", "auto_map", "_private", "unheard_of"]), values)
def test_every_other_key_counts(key, value):
    assume(key not in CONFIG or CONFIG[key] != value)
    assert of(CONFIG | {key: value}) != of()
    assert of(CONFIG | {"text_config": CONFIG["text_config"] | {key: value}}) != of()


def test_a_null_is_not_a_missing_key():
    """Mistral has no window if it is null, and one of 4,096 tokens if it is left out."""
    assert of(CONFIG | {"sliding_window": None}) != of()


def test_other_spellings_of_a_config_match():
    assert of(without(CONFIG, "dtype") | {"torch_dtype": "bfloat16"}) == of()
    assert of(without(CONFIG, "dtype") | {"torch_dtype": "float16"}) != of()
    whole = {"rope_theta": 10000, "rope_scaling": {"rope_type": "linear", "factor": 2}}
    assert of(CONFIG | whole) == of()


@pytest.mark.parametrize(
    "change",
    [
        {"model": BPE | {"merges": ["a b", "b é"]}},
        {"model": without(BPE, "ignore_merges") | {"byte_fallback": False}},
        {"truncation": {"max_length": 1, "strategy": "LongestFirst", "stride": 0}},
        {
            "padding": {
                "strategy": {"Fixed": 9},
                "direction": "Left",
                "pad_id": 0,
                "pad_type_id": 0,
                "pad_token": "a",
            }
        },
    ],
)
def test_tokenizers_that_give_the_same_tokens_match(change):
    assert Tokenizer(json.dumps(TOKENIZER | change)).encode("abé", add_special_tokens=True) == [
        3,
        2,
    ]
    assert of(tokenizer=TOKENIZER | change) == of()


@pytest.mark.parametrize(
    "change",
    [
        {"model": BPE | {"merges": BPE["merges"][::-1]}},
        {"model": BPE | {"vocab": BPE["vocab"] | {"a": 1, "b": 0}}},
        {"model": BPE | {"vocab": BPE["vocab"] | {"version": 5}}},
        {"model": BPE | {"ignore_merges": True}},
        {"normalizer": {"type": "Lowercase"}},
        {"added_tokens": [{"id": 5, "content": "<end>"}]},
        {"decoder": {"type": "Fuse"}},
    ],
)
def test_tokenizers_that_may_give_other_tokens_differ(change):
    assert of(tokenizer=TOKENIZER | change) != of()
