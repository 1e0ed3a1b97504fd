"""The official SDK's `parse` and `stream` helpers."""

import openai

from harness import MODEL
from tests.clients.weather import (
    ANSWER,
    REPORT,
    SCRIPTED_REPORT,
    TWO_CALLS,
    WEATHER_QUESTION,
    Weather,
    asking,
)

TOOLS = [openai.pydantic_function_tool(Weather)]
GREEDY = {"model": MODEL, "temperature": 0}


def client(url):
    return openai.OpenAI(base_url=url, max_retries=0)


def test_chat_parses_a_reply_streamed_or_whole(real):
    completions = client(real).chat.completions
    options = GREEDY | {"messages": asking(WEATHER_QUESTION), "response_format": Weather}
    with completions.stream(**options) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.get_final_completion().choices[0].message.parsed
    assert streamed == Weather.model_validate_json("".join(deltas))
    assert streamed == completions.parse(**options).choices[0].message.parsed


def test_responses_parses_a_reply_streamed_or_whole(real):
    responses = client(real).responses
    options = GREEDY | {"input": WEATHER_QUESTION, "text_format": Weather}
    with responses.stream(**options) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        streamed = stream.get_final_response().output_parsed
    assert streamed == Weather.model_validate_json("".join(deltas))
    assert streamed == responses.parse(**options).output_parsed


def test_chat_makes_a_round_with_a_named_call(real):
    completions, messages = client(real).chat.completions, asking(WEATHER_QUESTION)
    named = {"type": "function", "function": {"name": "Weather"}}
    first = completions.parse(messages=messages, tools=TOOLS, tool_choice=named, **GREEDY)
    [call] = first.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    messages += [
        first.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": REPORT},
    ]
    second = completions.parse(messages=messages, response_format=Weather, **GREEDY)
    assert isinstance(second.choices[0].message.parsed, Weather)


def test_responses_makes_a_round_with_a_required_call(real):
    responses = client(real).responses
    required = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    first = responses.parse(input=WEATHER_QUESTION, **required, **GREEDY)
    [call] = first.output
    assert isinstance(call.parsed_arguments, Weather)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": REPORT}
    second = responses.parse(
        input=[result], previous_response_id=first.id, text_format=Weather, **GREEDY
    )
    assert isinstance(second.output_parsed, Weather)


def test_chat_streams_a_round_of_calls_that_the_model_chose(scripted):
    completions, messages = client(scripted).chat.completions, asking(TWO_CALLS)
    with completions.stream(messages=messages, tools=TOOLS, **GREEDY) as stream:
        called = stream.get_final_completion().choices[0].message
    assert [call.function.parsed_arguments.city for call in called.tool_calls] == ["Oslo", "Rome"]
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": SCRIPTED_REPORT}
        for call in called.tool_calls
    ]
    reply = completions.parse(messages=[*messages, called, *results], tools=TOOLS, **GREEDY)
    assert reply.choices[0].message.content == ANSWER
