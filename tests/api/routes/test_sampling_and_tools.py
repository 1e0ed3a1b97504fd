"""Scoring, schemas, tools and vLLM's parameters, through HTTP with the official client."""

import json
import math
import re
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from harness import MODEL
from harness.scripted import script, script_text
from tests.api.routes.test_protocol import chat, choices_of, complete, force
from tests.support import APPLE, GARDEN, NEWLINE

# The SDK marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PROMPT = [9825, 42, 582, 28, 827]
ONE_BOOLEAN = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


class Weather(BaseModel):
    city: Literal["Oslo", "Rome"]


class Trip(BaseModel):
    start: Weather
    end: Weather
    is_return: bool


def call_text(city):
    return f'<tool_call>\n{{"name": "Weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def following(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def strict_json(text):
    def finite(number):
        assert math.isfinite(float(number))
        return float(number)

    return json.loads(text, parse_float=finite, parse_constant=finite)


def test_an_echo_scores_the_prompt_as_a_plain_forward_pass_does(real, card):
    import torch
    from transformers import AutoModelForCausalLM

    long = PROMPT * 8  # fills whole blocks, which are what is cached
    model = AutoModelForCausalLM.from_pretrained(card.folder, dtype=torch.float32)
    with torch.no_grad():
        table = model(torch.tensor([long])).logits[0].log_softmax(-1)
    expected = table[range(len(long) - 1), long[1:]].tolist()
    for prompt in (PROMPT, PROMPT, long, long):
        [choice] = complete(real, [prompt], echo=True, logprobs=1, max_tokens=0).choices
        first, *rest = choice.logprobs.token_logprobs
        assert (first, choice.text) == (None, card.tokenizer.decode(prompt))
        assert rest == pytest.approx(expected[: len(prompt) - 1], abs=1e-3)
        usage = complete(real, [prompt], max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens > 0


def test_an_evaluation_harness_gets_an_entry_even_for_eos(scripted, card):
    prompt = card.tokenizer.encode(script([]), add_special_tokens=False)
    options = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234}
    logprobs = complete(scripted, [prompt], **options).choices[0].logprobs
    assert (len(logprobs.tokens), logprobs.tokens[-1]) == (len(prompt) + 1, "<|im_end|>")
    assert logprobs.token_logprobs[-1] == max(logprobs.top_logprobs[-1].values())


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_logprobs_under_a_filter_or_a_schema_are_strict_json(scripted, mode):
    echoed = {"prompt": "Hello there", "echo": True, "logprobs": 5, "top_k": 1, "max_tokens": 3}
    reply = scripted.http.post("/v1/completions", json=echoed | {"logprobs_mode": mode})
    values = strict_json(reply.text)["choices"][0]["logprobs"]["token_logprobs"]
    assert [type(value) for value in values[1:]] == [float] * 4

    options = {"logprobs": True, "top_logprobs": 20, "response_format": following(ONE_BOOLEAN)}
    messages = [{"role": "user", "content": "Hi"}]
    body = {"messages": messages, "logprobs_mode": mode, "seed": 0, **options}
    reply = scripted.http.post("/v1/chat/completions", json=body)
    entries = strict_json(reply.text)["choices"][0]["logprobs"]["content"]
    assert {type(top["logprob"]) for entry in entries for top in entry["top_logprobs"]} == {float}
    assert {len(entry["top_logprobs"]) for entry in entries} == {20}


def test_whitespace_under_a_schema_is_bounded(scripted):
    options = force(NEWLINE) | {"response_format": following(ONE_BOOLEAN), "max_tokens": 300}
    [choice] = chat(scripted, **options).choices
    assert choice.finish_reason == "stop"
    assert json.loads(choice.message.content) in ({"ok": True}, {"ok": False})


@pytest.mark.parametrize("schema", [{"type": "strng"}, {"$ref": "#/$defs/gone"}], ids=str)
def test_a_bad_schema_is_refused(scripted, schema):
    with pytest.raises(openai.BadRequestError) as caught:
        chat(scripted, response_format=following(schema))
    assert caught.value.param == "response_format"


def test_a_pattern_and_a_length_both_hold(scripted):
    schema = {"type": "string", "pattern": "^a+$", "maxLength": 4}
    reply = chat(scripted, response_format=following(schema), logit_bias={"81": 100}, seed=0)
    assert re.fullmatch("a{1,4}", json.loads(reply.choices[0].message.content))


def test_the_sdks_parse_helpers_work_on_nested_models(real):
    client, options = real.client(), {"model": MODEL, "temperature": 0}
    messages = [{"role": "user", "content": "Plan a trip from Oslo to Rome."}]
    reply = client.chat.completions.parse(messages=messages, response_format=Trip, **options)
    assert isinstance(reply.choices[0].message.parsed, Trip)
    with client.responses.stream(input=messages, text_format=Trip, **options) as stream:
        assert stream.get_final_response().output_parsed == reply.choices[0].message.parsed


def test_a_named_call_is_valid_from_a_model_that_knows_no_tools(real):
    [choice] = (
        real.client()
        .chat.completions.parse(
            model=MODEL,
            messages=[{"role": "user", "content": "Tell me a story."}],
            tools=[openai.pydantic_function_tool(Weather)],
            tool_choice={"type": "function", "function": {"name": "Weather"}},
            seed=0,
        )
        .choices
    )
    [call] = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)


@pytest.mark.parametrize("strict", [False, True])
def test_two_streamed_calls_and_their_results_make_a_round(scripted, strict):
    function = {"name": "Weather", "parameters": Weather.model_json_schema(), "strict": strict}
    tools = [{"type": "function", "function": function}]
    messages = [
        {"role": "user", "content": script_text(f"{call_text('Oslo')}\n{call_text('Rome')}")}
    ]
    completions = scripted.client().chat.completions
    choices = choices_of(chat(scripted, messages=messages, tools=tools, stream=True))
    deltas = [call for choice in choices for call in choice.delta.tool_calls or []]
    assert [call.index for call in deltas if call.id] == [0, 1]
    assert len({call.id for call in deltas if call.id}) == 2
    assert not any(choice.delta.content for choice in choices)
    assert choices[-1].finish_reason == "tool_calls"
    joined = ["".join(c.function.arguments for c in deltas if c.index == i) for i in (0, 1)]
    assert joined == ['{"city": "Oslo"}', '{"city": "Rome"}']

    called = completions.create(model=MODEL, messages=messages, tools=tools).choices[0].message
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": script_text("It rains.")}
        for call in called.tool_calls
    ]
    [choice] = chat(scripted, messages=[*messages, called, *results], tools=tools).choices
    assert (choice.message.content, choice.finish_reason) == ("It rains.", "stop")


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_response_thinks_calls_and_takes_the_result(scripted, is_stored):
    responses = scripted.client().responses
    options = {"model": MODEL, "tools": [openai.pydantic_function_tool(Weather)]}
    asked = [{"role": "user", "content": script_text(f"<think>Hm</think>{call_text('Oslo')}")}]
    with responses.stream(input=asked, **options) as stream:
        first = stream.get_final_response()
    thought, call = first.output
    assert (thought.content[0].text, call.parsed_arguments) == ("Hm", Weather(city="Oslo"))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": script_text("Wet")}
    if is_stored:
        second = responses.parse(input=[result], previous_response_id=first.id, **options)
    else:
        second = responses.parse(input=[*asked, *first.output, result], **options)
    assert second.output_text == "Wet"


@pytest.mark.parametrize(
    ("token_ids", "fields", "text", "stop_reason"),
    [
        ([APPLE, GARDEN], {"stop_token_ids": [APPLE]}, "", APPLE),
        ([APPLE, GARDEN], {"stop": "pp", "include_stop_str_in_output": True}, " app", "pp"),
        ([APPLE, 1, GARDEN], {}, " apple garden", None),
        ([1, GARDEN], {"skip_special_tokens": False, "max_tokens": 2}, "<|im_start|> garden", None),
        ([APPLE], {"allowed_token_ids": [GARDEN], "max_tokens": 2}, " garden garden", None),
        (
            [APPLE],
            {"bad_words": ["apple"], "allowed_token_ids": [APPLE, GARDEN], "max_tokens": 1},
            " garden",
            None,
        ),
        ([], {"min_tokens": 2, "allowed_token_ids": [2, GARDEN]}, " garden garden", None),
        ([APPLE], {"structured_outputs": {"choice": ["<think>no"]}}, "<think>no", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_vllms_parameters_reach_the_worker(scripted, token_ids, fields, text, stop_reason):
    [choice] = chat(scripted, script(token_ids), extra_body=fields).choices
    assert (choice.message.content, choice.stop_reason) == (text, stop_reason)


def test_a_cache_salt_keeps_prefixes_apart(scripted):
    def cached(salt):
        reply = complete(scripted, "Salt " * 50, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    assert [cached("a"), cached("a"), cached("b")] == [False, True, False]
