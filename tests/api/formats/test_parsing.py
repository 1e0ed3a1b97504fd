"""What models write although no template does: other spellings, mistakes, and cut replies."""

import json
import random
from functools import partial

import pytest

from tests.api.dialects.rig import RESPONSES, Rig
from tests.api.formats.rig import (
    ONE_OF_EACH,
    answer_to,
    ask,
    model_with,
    parse,
    read_reply,
    thinking,
    tool,
)
from tokenmill_api.dialects.rendering import ReplyView
from tokenmill_api.parsing.formats.registry import FORMATS
from tokenmill_api.parsing.markup.parts import Call

each_format = pytest.mark.parametrize("case", ONE_OF_EACH, ids=lambda case: case.format)
TOOLS = [tool("get", city={"type": "string"})]
OSLO = [("get", {"city": "Oslo"})]
NEXT = "<|end|><|start|>assistant"


read = partial(read_reply, tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "reply", "thought", "text"),
    [
        (
            "qwen3_coder",
            "So\n<function=get>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
            "",
            "So",
        ),
        (
            "qwen3_coder",
            "<tool_call><function=get><parameter=city>Oslo</parameter></function>",
            "",
            "",
        ),
        ("mistral", '[TOOL_CALLS]get[ARGS] {"city": "Oslo"}Done.', "", "Done."),
        ("gemma4", '<|tool_call>call:get{ "city": "Oslo" }<tool_call|>', "", ""),
        (
            "Kimi-K2-Thinking",
            "<think>Hm<|tool_calls_section_begin|> <|tool_call_begin|> get:7 "
            '<|tool_call_argument_begin|> {"city": "Oslo"}',
            "Hm",
            "",
        ),
        ("harmony", '<|channel|>analysis to=functions.get code<|message|>{"city": "Oslo"}', "", ""),
        (
            "harmony",
            f"<|channel|>analysis<|message|>A{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}"
            f"<|channel|>analysis<|message|>B{NEXT}<|channel|>commentary to=functions.get "
            '<|constrain|>json<|message|>{"city": "Oslo"}<|call|>',
            "A\nB",
            "Wait.",
        ),
    ],
)
def test_a_call_may_be_spelled_in_other_ways(name, reply, thought, text):
    assert read(name, reply) == (thought, text, OSLO)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "<a>\n</parameter>\n</a>", "<a>\n</parameter>\n</a>"),
        ({"type": "string", "format": "date"}, "2027", "2027"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, "all"]}, "1", 1),
        ({"$ref": "#/properties/other"}, "12", "12"),
        ({"allOf": [{"$ref": "#/properties/other"}], "minLength": 1}, "12", "12"),
        ({"$ref": "#/properties/value"}, "12", 12),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "1", "1"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "1.5", 1.5),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, "{'a': [None, 'b']}", {"a": [None, "b"]}),
        ({"type": "array"}, "['\\ud800']", "['\\ud800']"),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({}, "0x10", "0x10"),
        ({"type": {"no": "type"}, "enum": 3}, "[]", []),
        (True, "Oslo", "Oslo"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bare_text_gets_the_type_that_its_schema_asks_for(schema, text, value):
    reply = f"<tool_call>\n<function=f>\n<parameter=value>\n{text}\n</parameter>\n</function>"
    [(_, arguments)] = read(
        "qwen3_coder", reply, tools=[tool("f", value=schema, other={"type": "string"})]
    )[2]
    assert json.dumps(arguments) == json.dumps({"value": value})


@each_format
def test_a_call_of_another_tool_and_a_cut_call_stay_text(case):
    form = FORMATS[case.format]
    unknown = form.write([Call("news", {"city": "Oslo"})]).removesuffix("<|call|>")
    cut = form.write([Call("get", {"city": "Oslo"})]).partition("slo")[0]
    for reply in (unknown, cut):
        rig = ask(case, tools=TOOLS, **thinking(False))
        lead = "</think>" * rig.prompt_text.rstrip().endswith("<think>")
        assert parse(rig, lead + reply) == ("", reply, [])


@each_format
def test_a_held_call_that_is_cut_says_so(case):
    cut = FORMATS[case.format].write([Call("get", {"city": "Oslo"})]).partition("slo")[0]
    rig = ask(case, tools=TOOLS, tool_choice="required", **thinking(False))
    lead = "</think>" * rig.prompt_text.rstrip().endswith("<think>")
    choice = answer_to(rig, lead + cut, "length")
    [call] = choice["message"]["tool_calls"]
    assert (call["function"]["arguments"], choice["finish_reason"]) == ('{"city": "O', "length")


def test_a_bad_call_in_a_section_does_not_take_the_good_one_before_it():
    calls = [Call(*OSLO[0]), Call("news", {})]
    _, text, found = read("deepseek_v3.1", FORMATS["deepseek_v3.1"].write(calls))
    assert found == OSLO
    assert text.startswith("<｜tool▁call▁begin｜>news")


@each_format
@pytest.mark.parametrize("promise", [{}, {"parallel_tool_calls": False}], ids=["free", "held"])
def test_no_jumble_of_markup_depends_on_where_it_is_cut(case, promise):
    form, draw = FORMATS[case.format], random.Random(case.format)
    call = form.write([Call("get", {"city": "Oslo", "n": [1, {"a": "b"}]})] * 2)
    fragments = [*form.markers(with_calls=True), form.thought.opener, form.thought.closer]
    fragments += ["<response>", "</response>", *'<{}[]"\\, \né']
    rig = ask(case, tools=TOOLS, **promise)
    for _ in range(60):
        cuts = [call[: draw.randint(0, len(call))], call[draw.randint(0, len(call)) :], call]
        reply = "".join(draw.choices(fragments + cuts * 4, k=draw.randint(1, 6)))
        cut = draw.randint(0, len(reply))
        assert parse(rig, reply) == parse(rig, [reply]) == parse(rig, [reply[:cut], reply[cut:]]), (
            reply
        )


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        ("<|channel|>final It rains.", "It rains."),
        ("<|channel|>final: It rains.<|end|>", ": It rains."),
        ("<|channel|>commentary to=functions.ge", ""),
        ("<|channel|>commentary to=functions.get js", ""),
        ("It rains.", "It rains."),
    ],
)
def test_gpt_oss_loses_no_text_and_shows_no_markup_when_a_header_never_ends(reply, text):
    assert read("harmony", reply) == ("", text, [])


def test_references_that_multiply_are_followed_only_so_far():
    big = {"type": "string", "description": "a" * 20_000}
    tools = [tool("f", big=big, **{f"k{n}": {"$ref": "#/properties/big"} for n in range(99)})]
    kinds = ReplyView.decode(ask("Qwen3-Coder", tools=tools).prepared.view).syntax.calls.kinds["f"]
    assert kinds["k0"] == ()
    assert "integer" in kinds["k98"]


def test_granite_3_answers_without_its_tags():
    reply = "<think>Hm</think>\n<response>\nIt rains.</response>"
    assert read("granite3", reply, reasoning_effort="low") == ("Hm", "It rains.", [])


def test_a_thought_between_two_texts_is_an_item_of_its_own():
    rig = Rig(RESPONSES, model_with("gptoss"))
    reply = f"<|channel|>commentary<|message|>A{NEXT}<|channel|>analysis<|message|>B{NEXT}"
    output = rig.whole(rig.log_of(f"{reply}<|channel|>final<|message|>C"))["output"]
    texts = [(item["type"], item["content"][0]["text"].strip()) for item in output]
    assert texts == [("message", "A"), ("reasoning", "B"), ("message", "C")]


@each_format
def test_a_view_that_release_1_would_misread_has_a_later_version(case):
    version = ReplyView.decode(ask(case).prepared.view).version
    assert version == (1 if case.format in ("hermes", "llama3") else 2)
