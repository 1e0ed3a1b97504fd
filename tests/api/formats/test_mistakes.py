"""Tags that real models drop or misplace."""

from functools import partial

import pytest

from tests.api.formats.rig import case_for, read_reply, thinking, tool
from tokenmill_api.parsing.formats.registry import FORMATS
from tokenmill_api.parsing.markup.parts import Call

STRING = {"type": "string"}
TOOLS = [tool("write", text=STRING, path=STRING)]
WRITTEN = ("write", {"text": "x=1", "path": "a.py"})


read = partial(read_reply, tools=TOOLS)


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "GLM-4.7-Flash", "minimax_m2", "gemma4"])
def test_calls_in_a_thought_count_only_if_the_reply_ends_with_them(name):
    form = FORMATS[case_for(name).format]
    opener, closer = form.thought.opener * (name == "gemma4"), form.thought.closer
    call, draft = form.write([Call(*WRITTEN)] * 2), form.write([Call("write", {})])
    for thought in ("Hm", f"Or {draft}? No."):
        for ending in ("", f"\n{closer}\n"):
            reply = f"{opener}{thought}\n{call}{ending}"
            assert read(name, reply, **thinking(True)) == (thought, "", [WRITTEN] * 2)
    assert read(name, f"{opener}Or {draft}{closer}No.", **thinking(True)) == (
        f"Or {draft}",
        "No.",
        [],
    )
    assert read(name, f"{opener}Or {draft} or", **thinking(True)) == (f"Or {draft} or", "", [])


@pytest.mark.parametrize(
    ("dropped", "nth"), [("</parameter>", 0), ("</parameter>", 1), ("</function>", 0)]
)
def test_a_closing_tag_that_qwen_drops_joins_neither_arguments_nor_calls(dropped, nth):
    parts = FORMATS["qwen3_coder"].write([Call(*WRITTEN)] * 2).split(f"\n{dropped}")
    parts[nth : nth + 2] = [parts[nth] + parts[nth + 1]]
    assert read("Qwen3-Coder", f"\n{dropped}".join(parts)) == ("", "", [WRITTEN] * 2)


def test_a_value_may_still_quote_tags_that_could_not_come_there():
    arguments = {"text": "a\n<parameter=text>\n<parameter=other>\n</function>\nb"}
    reply = FORMATS["qwen3_coder"].write([Call("write", arguments)])
    assert read("Qwen3-Coder", reply) == ("", "", [("write", arguments)])


@pytest.mark.parametrize(
    ("name", "reply", "thought"),
    [
        ("minimax_m3", "</mm:think>Hello", ""),
        ("gemma4", "<channel|>Hello", ""),
        ("gemma4", "<|channel>thought\nA<channel|>\n<|channel>thought\nB<channel|>Hello", "A\nB"),
    ],
)
def test_a_lone_closer_and_a_second_thought_stay_out_of_the_answer(name, reply, thought):
    assert read(name, reply) == (thought, "Hello", [])


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object", "$ref": "#/$defs/a", "$defs": {"a": {"properties": {"x": STRING}}}},
        {"oneOf": [{"properties": {"y": STRING}}, {"properties": {"x": STRING}}]},
        {"allOf": [{"required": ["x"]}, {"properties": {"x": STRING}}]},
        {"additionalProperties": STRING},
    ],
    ids=["$ref", "oneOf", "allOf", "additionalProperties"],
)
def test_an_argument_has_its_type_wherever_the_schema_states_it(parameters):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    reply = FORMATS["qwen3_coder"].write([Call("f", {"x": "12"})])
    assert read("Qwen3-Coder", reply, tools=tools)[2] == [("f", {"x": "12"})]


@pytest.mark.parametrize("kind", ["string", "object", "array"])
def test_a_nullable_argument_of_any_type_may_be_null(kind):
    reply = FORMATS["minimax_m3"].write([Call("f", {"x": None})])
    tools = [tool("f", x={"type": kind, "nullable": True})]
    assert read("minimax_m3", reply, tools=tools)[2] == [("f", {"x": None})]
