"""The reply parser, apart from any endpoint."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.events import Token
from tokenmill_api.parsing.reply import ReplyParser
from tokenmill_api.parsing.syntax import HERMES, LLAMA3, CallSyntax, Kind, Syntax

F = '{"name": "f", "arguments": {"a": 1}}'
LLAMA_F = '{"name": "f", "parameters": {"a": 1}}'
CALLED = [("call", "f"), ("arguments", '{"a": 1}')]


def syntax(form=HERMES, reasoning="optional", names=("f", "g"), **flags):
    return Syntax(reasoning=reasoning, calls=CallSyntax(format=form, names=names, **flags))


def parse(rules, texts):
    parser = ReplyParser(rules)
    pieces = [piece for text in texts for piece in parser.feed(Token(0, 0, text))]
    joined = []
    for kind, text in pieces + parser.finish():
        name = kind.name.lower()
        if joined and joined[-1][0] == name and kind is not Kind.CALL:
            joined[-1] = (name, joined[-1][1] + text)
        elif text:
            joined.append((name, text))
    return joined


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>\n", CALLED),
        (HERMES, f"<tool_call>{F}</tool_call>\n<tool_call>{F}", CALLED * 2),
        (
            HERMES,
            f"Wait.\n\n<tool_call>{F}</tool_call> Done.",
            [("text", "Wait."), *CALLED, ("text", " Done.")],
        ),
        (
            HERMES,
            r'<tool_call>{"name":"g","arguments":{"a":"}\"</tool_call>\\","b":[{}]}}</tool_call>',
            [("call", "g"), ("arguments", r'{"a":"}\"</tool_call>\\","b":[{}]}')],
        ),
        (
            HERMES,
            f"<think>\nOr <tool_call>{F}?\n</think>\n\n<tool_call>{F}</tool_call>",
            [("reasoning", f"Or <tool_call>{F}?"), *CALLED],
        ),
        (
            HERMES,
            f'<tool_call>{{"name": </tool_call><tool_call>{F}</tool_call>',
            [("text", '<tool_call>{"name": </tool_call>'), *CALLED],
        ),
        (LLAMA3, LLAMA_F, CALLED),
        (LLAMA3, f"<|python_tag|>{LLAMA_F}; {LLAMA_F}", CALLED * 2),
        (LLAMA3, f"Wait. <|python_tag|>{LLAMA_F}", [("text", "Wait."), *CALLED]),
    ],
)
def test_calls_are_taken_out_of_the_text(form, text, expected, is_held):
    assert parse(syntax(form, is_held=is_held), [text]) == expected
    assert parse(syntax(form, is_held=is_held), text) == expected


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"arguments": {"a": 1}, "name": "f"}', '{"a": 1}'),
        ('{"type": "function", "name": "f", "parameters": {}}', "{}"),
        (r'{"name": "f", "arguments": "{\"a\": 1}"}', '{"a": 1}'),
        ('{"name": "f"}', "{}"),
    ],
)
def test_a_free_call_may_be_spelled_in_other_ways(written, arguments):
    assert parse(syntax(), f"<tool_call>{written}</tool_call>") == [
        ("call", "f"),
        ("arguments", arguments),
    ]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "a <tool_ca"),
        (HERMES, "Use <tool_call> tags. \n"),
        (HERMES, '<tool_call>\n{"name": "f", "arguments": {"a": '),
        (HERMES, '<tool_call>{"name": "f", "arguments": {a: 1}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "city": "Oslo"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a":' + "[" * 3000 + "]" * 3000 + "}}"),
        (HERMES, F),
        (HERMES, "Say <think>this</think>"),
        (HERMES, "\n<thin"),
        (LLAMA3, '{"name": "Ada", "born": 1815}'),
        (LLAMA3, f"For example {LLAMA_F}"),
        (LLAMA3, "<|python_tag|>print(1)"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_no_call_stays_text(form, text):
    assert parse(syntax(form), text) == [("text", text)]


@pytest.mark.parametrize(
    ("form", "text"), [(HERMES, f'{{"a": "<tool_call>{F}</tool_call>"}}'), (LLAMA3, LLAMA_F)]
)
def test_the_users_json_is_never_a_call(form, text):
    assert parse(syntax(form, is_held=True, is_text_json=True), text) == [("text", text)]


@pytest.mark.parametrize(
    ("mode", "text", "expected"),
    [
        ("optional", "<think>a b</think> c", [("reasoning", "a b"), ("text", "c")]),
        ("optional", "<think>\n\n</think>\n\nc", [("text", "c")]),
        ("optional", "<think>a </thi", [("reasoning", "a </thi")]),
        ("open", "a\n</think>b</think>", [("reasoning", "a"), ("text", "b</think>")]),
        ("off", "<think>a</think>", [("text", "<think>a</think>")]),
    ],
)
def test_a_thought_is_taken_off_the_front(mode, text, expected):
    assert parse(Syntax(reasoning=mode), text) == expected


def test_a_held_call_releases_its_arguments_as_they_come():
    parser = ReplyParser(syntax(is_held=True))
    head = parser.feed(Token(0, 0, '<tool_call>{"name": "f", "arguments": {"a'))
    assert [piece.text for piece in head] == ["f", '{"a']
    assert [piece.text for piece in parser.feed(Token(0, 0, '": 1'))] == ['": 1']


fragments = st.sampled_from(
    [
        *("<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>", F, LLAMA_F),
        *('{"name": "f", "arguments": {', *'<{}"\\; \né'),
    ]
)
replies = st.lists(fragments, max_size=12).map("".join)
forms = st.sampled_from([HERMES, LLAMA3])


@settings(max_examples=400)
@given(replies, forms, st.sampled_from(["off", "optional", "open"]), st.data())
def test_the_result_does_not_depend_on_where_tokens_end(text, form, mode, data):
    flags = {"is_held": data.draw(st.booleans()), "is_text_json": data.draw(st.booleans())}
    rules = syntax(form, mode, **flags)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    parts = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    assert parse(rules, parts) == parse(rules, [text]) == parse(rules, text)


@settings(max_examples=200)
@given(replies, forms, st.booleans())
def test_without_a_valid_call_not_a_character_is_lost(text, form, is_held):
    pieces = parse(syntax(form, "off", names=("other",), is_held=is_held), text)
    assert pieces == ([("text", text)] if text else [])
