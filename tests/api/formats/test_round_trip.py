"""A template is its own oracle: what it writes for a message, the parser must give back."""

import json
import random

import pytest

from tests.api.formats.rig import (
    CASES,
    answer_to,
    ask,
    calls_in,
    decoded,
    model_with,
    parse,
    says,
    thinking,
    tool,
    written_by_template,
)
from tokenmill_api.parsing.formats.registry import FORMATS

each_case = pytest.mark.parametrize("case", CASES, ids=str)
NAMES = ["get", "get_all", "mcp.fs:read-file"]
KEYS = ["a", "path", "path2", "new_text", "Zone", "item"]
WORDS = ["Oslo", "雪", "é", '"', "\\", "\\n", "'", "<b>", "</", "a<b", "{", "}", "[", "]", ",", ":"]
LOOKALIKES = ["", "12", "007", "true", "None", '{"a": 1}', "[1]", '"x"', " x ", "\nx\n", "a\n\tb"]


def some_text(draw):
    return "".join(draw.choices([*WORDS, " ", "\n"], k=draw.randint(1, 6)))


def some_value(draw, has_null, depth=0):
    """A schema, and a value that fits it."""
    kinds = ["text", "lookalike", "enum", "integer", "number", "boolean"]
    match draw.choice(kinds + ["null"] * has_null + ["array", "object"] * (depth < 2)):
        case "text":
            return {"type": "string"}, some_text(draw)
        case "lookalike":
            return {"type": "string"}, draw.choice(LOOKALIKES)
        case "enum":
            return {"type": "string", "enum": ["1", "low", "lower"]}, draw.choice(["1", "low"])
        case "integer":
            return {"type": "integer"}, draw.randint(-99, 10**12)
        case "number":
            return {"type": "number"}, draw.randint(-99, 99) / 8
        case "boolean":
            return {"type": "boolean"}, draw.random() < 0.5
        case "null":
            return {"anyOf": [{"type": "string"}, {"type": "null"}]}, draw.choice([None, "nul"])
        case "array":
            schema, value = some_value(draw, has_null, depth + 1)
            return {"type": "array", "items": schema}, [value] * draw.randint(0, 2)
    properties, value = some_members(draw, has_null, depth + 1)
    return {"type": "object", "properties": properties}, value


def some_members(draw, has_null, depth=0):
    pairs = {
        key: some_value(draw, has_null, depth) for key in draw.sample(KEYS, draw.randint(0, 3))
    }
    return ({key: pair[index] for key, pair in pairs.items()} for index in (0, 1))


def some_turn(case, draw):
    """Tools, and the thought, text and calls of a reply."""
    can = case.writes.split()
    members = {name: [*some_members(draw, "null" in can)] for name in NAMES}
    tools = [tool(name, **properties) for name, (properties, _) in members.items()]
    names = draw.choices(NAMES, k=draw.choice([0, 1, 1, 3] if "parallel" in can else [0, 1, 1]))
    has_thought = "thought" in can and draw.random() < 0.7
    has_text = not names or ("text" in can and draw.random() < 0.5)
    thought = f"Hm {some_text(draw)}." if has_thought else ""
    text = f"So {some_text(draw)}." if has_text else ""
    return tools, thought, text, [(name, members[name][1]) for name in names]


def test_every_format_is_tested_on_a_template_that_chooses_it():
    assert {case.format for case in CASES} == FORMATS.keys()
    for case in CASES:
        assert model_with(case.template).template(with_tools=True).fit.format.name == case.format


@each_case
def test_a_reply_comes_back_whole_wherever_it_is_cut(case):
    for seed in range(12):
        tools, thought, text, calls = some_turn(case, random.Random(f"{case} {seed}"))
        fields = {"tools": tools, **thinking(bool(thought))}
        reply = written_by_template(case, says(text, thought, calls), **fields)
        rig = ask(case, **fields)
        whole = parse(rig, [reply])
        assert (whole[0], whole[1].removeprefix("\n")) == (thought, text), reply
        # As JSON, since Python takes true for 1.
        assert json.dumps(decoded(whole[2]), sort_keys=True) == json.dumps(calls, sort_keys=True)
        assert parse(rig, reply) == whole
        for cut in range(1, len(reply)) if seed < 4 else ():
            assert parse(rig, [reply[:cut], reply[cut:]]) == whole, (reply, cut)


@each_case
@pytest.mark.parametrize("skips", [True, False])
def test_a_client_gets_it_whether_or_not_special_tokens_are_skipped(case, skips):
    thought = "Hm." * ("thought" in case.writes)
    fields = {"tools": [tool("get", city={"type": "string"})], **thinking(bool(thought))}
    calls = [("get", {"city": "Tromsø"})]
    rig = ask(case, skip_special_tokens=skips, **fields)
    choice = answer_to(rig, written_by_template(case, says("", thought, calls), **fields))
    assert (calls_in(choice), choice["finish_reason"]) == (calls, "tool_calls")
    assert (choice["message"].get("reasoning", ""), choice["message"]["content"]) == (thought, None)


@pytest.mark.parametrize("case", [case for case in CASES if "thought" in case.writes], ids=str)
def test_a_plain_chat_gets_the_thought_apart(case):
    reply = written_by_template(case, says("It rains.", "Hm."), **thinking(True))
    message = answer_to(ask(case, **thinking(True)), reply)["message"]
    assert (message["reasoning"], message["content"]) == ("Hm.", "It rains.")
