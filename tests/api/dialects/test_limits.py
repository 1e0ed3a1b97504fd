import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.errors import RequestError
from tokenmill_api.limits import MAX_JSON_DEPTH, MAX_JSON_PARTS, decode_json

texts = st.text('a[{"\\\0雪🦊')
values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


def nested(depth):
    return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@given(st.dictionaries(texts, values, max_size=3), st.booleans())
def test_valid_json_is_decoded_as_it_is(body, ensure_ascii):
    assert decode_json(json.dumps(body, ensure_ascii=ensure_ascii).encode()) == body


@pytest.mark.parametrize(
    ("raw", "param", "cause"),
    [
        (b"", None, "not valid JSON"),
        (b'{"a": 1', None, "not valid JSON"),
        (b'{"a": "\xff"}', None, "not valid JSON"),
        (b'{"a": ' + b"1" * 5000 + b"}", None, "not valid JSON"),
        (b"[1]", None, "must be a JSON object"),
        (b'{"temperature": NaN}', "temperature", "finite"),
        (b'{"logit_bias": {"1": -Infinity}}', "logit_bias", "'logit_bias.1' is not a finite"),
        (b'{"top_p": 1e999}', "top_p", "finite"),
        (rb'{"messages": [{"content": "\ud83d"}]}', "messages", "'messages[0].content' holds a"),
        (b'{"prompt": "\xed\xa0\xbd"}', "prompt", "lone surrogate"),
        (rb'{"\udc00": 1}', r"\udc00", "lone surrogate"),
        (nested(MAX_JSON_DEPTH + 1), None, "nested"),
        (nested(100_000), None, "nested"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_body_is_refused_with_its_cause(raw, param, cause):
    with pytest.raises(RequestError) as caught:
        decode_json(raw)
    assert caught.value.param == param
    assert cause in caught.value.message.encode().decode()


def test_depth_counts_neither_siblings_nor_brackets_in_strings():
    assert decode_json(nested(MAX_JSON_DEPTH))
    assert decode_json(json.dumps({"a": "[" * 1000, "b": [[]] * 1000}).encode())


@pytest.mark.parametrize("lead", ["", "\\", '"', '\\"'])
def test_parts_are_counted_outside_strings_only(lead):
    text = {"a": lead, "b": "[{:" * MAX_JSON_PARTS}
    assert decode_json(json.dumps(text).encode()) == text
    raw = b'{"a": %b, "b": [%b0]}' % (json.dumps(lead).encode(), b"[]," * MAX_JSON_PARTS)
    with pytest.raises(RequestError, match="objects, arrays and keys"):
        decode_json(raw)


def test_a_fault_among_very_many_values_is_placed_by_its_offset():
    with pytest.raises(RequestError, match=r"not valid JSON.*byte 200007"):
        decode_json(b'{"a": [' + b"1," * 100_000 + b"NaN]}")
