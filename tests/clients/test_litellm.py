"""LiteLLM, as its OpenAI provider and as its vLLM one."""

import json
from functools import partial

import litellm
import openai
import pytest

from harness import MODEL
from tests.clients.weather import (
    ANSWER,
    QUESTION,
    REPORT,
    SCRIPTED_REPORT,
    TWO_CALLS,
    WEATHER_QUESTION,
    Weather,
    asking,
)

TOOLS = [openai.pydantic_function_tool(Weather)]


@pytest.fixture(params=["openai", "hosted_vllm"])
def complete(request, monkeypatch):
    monkeypatch.setattr(litellm, "telemetry", False, raising=False)
    return partial(litellm.completion, f"{request.param}/{MODEL}", temperature=0, max_tokens=80)


def result(call, text):
    return {"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": text}


def test_a_streamed_turn_equals_the_whole_one(complete, real):
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(complete(asking(QUESTION), api_base=real, **streaming))
    streamed, whole = (
        litellm.stream_chunk_builder(chunks),
        complete(asking(QUESTION), api_base=real),
    )
    assert len(chunks) > 3
    assert "Paris" in streamed.choices[0].message.content
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.usage.total_tokens == whole.usage.total_tokens


def test_a_required_call_makes_a_round(complete, real):
    messages = asking(WEATHER_QUESTION)
    required = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    [choice] = complete(messages, api_base=real, **required).choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    Weather.model_validate_json(call.function.arguments)
    reply = complete([*messages, choice.message, result(call, REPORT)], api_base=real)
    assert reply.choices[0].message.content


def test_calls_that_the_model_chose_make_a_streamed_round(complete, scripted):
    def streamed(messages):
        chunks = list(complete(messages, api_base=scripted, tools=TOOLS, stream=True))
        return litellm.stream_chunk_builder(chunks).choices[0].message

    called = streamed(asking(TWO_CALLS))
    arguments = [json.loads(call.function.arguments) for call in called.tool_calls]
    assert arguments == [{"city": "Oslo"}, {"city": "Rome"}]
    results = [result(call, SCRIPTED_REPORT) for call in called.tool_calls]
    assert streamed([*asking(TWO_CALLS), called, *results]).content == ANSWER
