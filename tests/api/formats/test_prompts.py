"""Prompts on real templates: as transformers writes them, and with nothing lost where it would."""

import json
import random
import re
from functools import cache
from itertools import takewhile

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.api.dialects.rig import HELLO
from tests.api.formats.rig import CASES, SPECIAL_TOKENS, ask, case_for, says, tool
from tests.support.templates import real_templates
from tokenmill.errors import RequestError
from tokenmill_api.parsing.formats.registry import FORMATS
from tokenmill_api.parsing.markup.parts import Call
from tokenmill_api.prompting.conversation import Conversation, write_prompt
from tokenmill_api.prompting.templates import ChatTemplate
from tokenmill_api.prompting.tools import Tool, choose_tools

TOOLS = [tool("get", city={"type": "string", "description": "Its <name>"})]
SYSTEM = {"role": "system", "content": "Be brief & kind."}
BUILT_IN_PROMPT = "You can call these functions"
# Speech and translation templates take no chat. The other two need what only their servers give.
NO_CHAT = re.compile("-tts|ASR|translategemma|firefunction|llama-cpp-deepseek-r1")


def by_transformers(template, messages, **variables):
    [prompt], _ = render_jinja_template(
        [messages],
        chat_template=real_templates()[template],
        add_generation_prompt=True,
        **SPECIAL_TOKENS,
        **variables,
    )
    return prompt


@pytest.mark.parametrize("template", [case.template for case in CASES] + ["gemma3", "smollm2"])
def test_a_chat_is_written_as_by_transformers(template):
    talk = [
        SYSTEM,
        *HELLO,
        {"role": "assistant", "content": "雪"},
        {"role": "user", "content": "So?"},
    ]
    assert ask(template, messages=talk).prompt_text == by_transformers(template, talk)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_tool_round_is_written_as_by_transformers(case):
    call_id = "functions.get:0" if case.format == "kimi_k2" else "abcdefgh1"

    def talk(arguments, **thought):
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": "get", "arguments": arguments},
        }
        said = {"role": "assistant", "content": "", "tool_calls": [call], **thought}
        return [SYSTEM, *HELLO, said, {"role": "tool", "tool_call_id": call_id, "content": "Rain"}]

    arguments = {"city": "Tromsø"}
    prompt = ask(case, messages=talk(json.dumps(arguments)), tools=TOOLS).prompt_text
    if case.format in ("deepseek_v3", "deepseek_v3.1"):  # no tool section, and arguments as text
        prompt = re.sub(rf"(?s)\n\n{BUILT_IN_PROMPT}.*?(?=<｜User｜>)", "", prompt)
        arguments = json.dumps(arguments, ensure_ascii=False)
    messages = talk(arguments)
    if case.format == "mistral_nemo":  # its template drops the system message after a result
        messages[:2] = [{"role": "user", "content": f"{SYSTEM['content']}\n\nHello"}]
    if case.format == "phi4_mini":
        messages[0] = SYSTEM | {"tools": json.dumps([TOOLS[0]["function"]])}
    if case.format in ("granite3", "phi4_mini") or case.template == "Kimi-K2-Thinking":
        # Their templates write no calls in transformers, so a client puts them in the text.
        text = FORMATS[case.format].write([Call("get", arguments, call_id)])
        messages[2] = {"role": "assistant", "content": text}
    assert prompt == by_transformers(case.template, messages, tools=TOOLS)


@cache
def template_named(name):
    return ChatTemplate(real_templates()[name], SPECIAL_TOKENS)


def prompt_for(name, messages, tools):
    use = choose_tools(tools, "auto", None, is_parallel=True)
    return write_prompt(
        Conversation(param="messages", messages=messages, tool_use=use), template_named(name)
    )


def some_conversation(draw):
    """Roles in any order that a client may send, with a mark in each text that must be shown."""
    marks = (f"mark{number}." for number in range(100))
    messages = []
    for role in draw.choices(
        ["system", "user", "user", "assistant", "calls"], k=draw.randint(1, 6)
    ):
        if role != "calls":
            messages.append({"role": role, "content": next(marks)})
            continue
        ids = [f"call_{len(messages)}_{index}" for index in range(draw.randint(1, 2))]
        function = {"name": "get", "arguments": {"city": "Oslo"}}
        calls = [{"id": id_, "type": "function", "function": function} for id_ in ids]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": id_, "content": next(marks)} for id_ in ids]
    messages = messages[draw.random() < 0.3 :]  # as a client trims it
    if not any(message["role"] == "user" for message in messages) or role == "assistant":
        messages.append({"role": "user", "content": next(marks)})
    return messages


def turns_from(messages):
    """For each message, the assistant's messages that begin with it."""
    return (
        takewhile(lambda message: message["role"] == "assistant", messages[index:])
        for index in range(len(messages))
    )


def check_nothing_is_lost(name, num_conversations):
    for seed in range(num_conversations):
        messages = some_conversation(random.Random(seed))
        has_tools = seed % 2 or "tool_use" in name
        prompt = prompt_for(name, messages, [Tool("get")] * bool(has_tools))
        # Some templates show only the calls of a turn that also has text.
        lost = [
            message
            for message, rest in zip(messages, turns_from(messages), strict=True)
            if message["content"] not in prompt and not any("tool_calls" in it for it in rest)
        ]
        assert not lost, (name, [message["role"] for message in messages], prompt)
        assert prompt.count("Oslo") >= sum(len(each.get("tool_calls", ())) for each in messages)


@pytest.mark.parametrize("name", [case.template for case in CASES])
def test_no_text_is_lost_in_any_order_of_roles(name):
    check_nothing_is_lost(name, 60)


@pytest.mark.slow
def test_that_holds_on_every_template():
    for name in real_templates():
        if not NO_CHAT.search(name):
            check_nothing_is_lost(name, 40)


@pytest.mark.parametrize(
    "template",
    [
        "gptoss",
        "HuggingFaceTB-SmolLM3-3B",
        "deepseek_r1_distill",
        "Qwen3.5-4B",
        "gemma3",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "mistralai-Ministral-3-14B-Reasoning-2512",
    ],
)
def test_every_instruction_reaches_the_model_in_its_place(template):
    roles = ["system", "developer", "user", "assistant", "system", "user"]
    talk = [{"role": role, "content": f"mark{index}"} for index, role in enumerate(roles)]
    order = "".join(re.findall(r"mark(\d)", ask(template, messages=talk).prompt_text))
    assert order == ("230145" if "Nemo" in template else "012345")  # Nemo's own place for them


@pytest.mark.parametrize(
    "template",
    ["gemma3", "mistralai-Mistral-Nemo-Instruct-2407", "mistralai-Ministral-3-14B-Reasoning-2512"],
)
def test_a_user_may_speak_after_a_result(template):
    result = {"role": "tool", "tool_call_id": "call_0", "content": "Rain"}
    talk = [*HELLO, says(calls=[("get", {})]), result, {"role": "user", "content": "And now?"}]
    assert re.search(r"(?s)Rain.*And now\?", ask(template, messages=talk, tools=TOOLS).prompt_text)


def test_a_template_that_walks_content_parts_gets_parts():
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert ask("idefics3").prompt_text == by_transformers("idefics3", parts)
    begun = [*HELLO, {"role": "assistant", "content": "Hi, I"}]
    prompt = ask("idefics3", messages=begun, continue_final_message=True).prompt_text
    assert prompt.endswith("Assistant: Hi, I")


def test_the_built_in_prompt_is_only_for_a_template_without_a_tool_section():
    for case in CASES:
        has_none = case.format in ("deepseek_v3", "deepseek_v3.1")
        assert (BUILT_IN_PROMPT in ask(case, tools=TOOLS).prompt_text) == has_none
    assert BUILT_IN_PROMPT not in ask("olmo3_instruct", tools=TOOLS).prompt_text  # no known format
    example = "<｜tool▁call▁begin｜>function_name<｜tool▁sep｜>"
    assert example in ask(case_for("deepseek_v3.1"), tools=TOOLS).prompt_text


def test_a_result_follows_its_own_call_on_gpt_oss():
    said = says("Wait.", "Hm.", [("get", {}), ("news", {})])
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"R{n}"} for n in (1, 0)]
    prompt = ask("gptoss", messages=[*HELLO, said, *results], tools=TOOLS).prompt_text
    assert re.findall(r'functions\.(\w+) to=assistant[^"]*"(\w+)', prompt) == [
        ("get", "R0"),
        ("news", "R1"),
    ]
    assert "Hm.\nWait." in prompt


def test_gemma_4_gets_a_turn_to_answer_in_after_it_spoke_beside_a_call():
    result = {"role": "tool", "tool_call_id": "call_0", "content": "Rain"}
    prompt = ask(
        "gemma4", messages=[*HELLO, says("Wait.", calls=[("get", {})]), result]
    ).prompt_text
    assert prompt.endswith("Wait.<turn|>\n<|turn>model\n")


@pytest.mark.parametrize(
    ("template", "schema", "shown"),
    [
        ("gptoss", {"type": "integer", "enum": [1, 2], "default": 1}, "Default: 1."),
        (
            "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
            {"type": ["string", "null"]},
            "string or null",
        ),
    ],
)
def test_a_schema_that_trips_the_template_is_shown_in_a_simpler_form(template, schema, shown):
    assert shown in ask(template, tools=[*TOOLS, tool("odd", level=schema)]).prompt_text


def test_a_schema_that_cannot_be_shown_is_refused_by_its_name():
    with pytest.raises(RequestError, match="'odd' in 'tools'"):
        ask("gptoss", tools=[*TOOLS, tool("odd", level={"description": 5})])


def test_kimi_sees_ids_of_its_own_form():
    result = {"role": "tool", "tool_call_id": "call_0", "content": "Rain"}
    talk = [*HELLO, says(calls=[("get", {})]), result]
    assert "Return of functions.get:0" in ask("moonshotai-Kimi-K2", messages=talk).prompt_text


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_call_that_was_cut_short_can_be_sent_back(case):
    said = says(calls=[("get", {})])
    said["tool_calls"][0]["function"]["arguments"] = '{"city": "Osl'
    talk = [*HELLO, said, {"role": "tool", "tool_call_id": "call_0", "content": "Bad JSON"}]
    assert "Osl" in ask(case, messages=talk, tools=TOOLS).prompt_text


def test_an_effort_turns_thinking_on_where_the_template_calls_it_so():
    assert ask("deepseekv3_v5").prompt_text.endswith("</think>")
    assert ask("deepseekv3_v5", reasoning_effort="high").prompt_text.endswith("<think>")
