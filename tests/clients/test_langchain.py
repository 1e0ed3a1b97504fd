"""LangChain's ChatOpenAI, over both of the endpoints that it can use."""

from functools import partial, reduce
from operator import add

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI

from harness import MODEL
from tests.clients.weather import (
    ANSWER,
    QUESTION,
    REPORT,
    SCRIPTED_REPORT,
    TWO_CALLS,
    WEATHER_QUESTION,
    Weather,
)


@pytest.fixture(params=["chat", "responses"])
def connect(request):
    options = {"model": MODEL, "temperature": 0, "max_tokens": 80, "max_retries": 0}
    uses_responses = request.param == "responses"
    return partial(ChatOpenAI, stream_usage=True, use_responses_api=uses_responses, **options)


def test_a_streamed_turn_equals_the_whole_one(connect, real):
    model = connect(base_url=real)
    chunks, whole = list(model.stream(QUESTION)), model.invoke(QUESTION)
    streamed = reduce(add, chunks)
    assert sum(bool(chunk.text) for chunk in chunks) > 1
    assert "Paris" in streamed.text
    assert streamed.text == whole.text
    assert streamed.usage_metadata["total_tokens"] == whole.usage_metadata["total_tokens"]


def test_a_named_call_makes_a_round(connect, real):
    model, asked = connect(base_url=real), HumanMessage(WEATHER_QUESTION)
    called = model.bind_tools([Weather], tool_choice="Weather").invoke([asked])
    [call] = called.tool_calls
    Weather.model_validate(call["args"])
    assert model.invoke([asked, called, ToolMessage(REPORT, tool_call_id=call["id"])]).text


def test_calls_that_the_model_chose_make_a_streamed_round(connect, scripted):
    model, asked = connect(base_url=scripted).bind_tools([Weather]), HumanMessage(TWO_CALLS)
    called = reduce(add, model.stream([asked]))
    assert [call["args"] for call in called.tool_calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    results = [ToolMessage(SCRIPTED_REPORT, tool_call_id=call["id"]) for call in called.tool_calls]
    assert reduce(add, model.stream([asked, called, *results])).text == ANSWER


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_is_parsed(connect, real, method):
    model = connect(base_url=real).with_structured_output(Weather, method=method)
    assert isinstance(model.invoke(WEATHER_QUESTION), Weather)
