"""The OpenAI Agents SDK, with its Responses model and its chat one."""

import pytest
from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    function_tool,
)
from openai import AsyncOpenAI

from harness import MODEL
from tests.clients.weather import (
    ANSWER,
    QUESTION,
    REPORT,
    SCRIPTED_REPORT,
    TWO_CALLS,
    WEATHER_QUESTION,
    City,
    Weather,
)


@pytest.fixture(params=[OpenAIResponsesModel, OpenAIChatCompletionsModel])
def connect(request):
    def connect(url, tool_choice=None, **options):
        model = request.param(MODEL, AsyncOpenAI(base_url=url, max_retries=0))
        settings = ModelSettings(
            temperature=0, max_tokens=80, tool_choice=tool_choice, include_usage=True
        )
        return Agent(name="Guide", model=model, model_settings=settings, **options)

    return connect


def weather_tool(cities, report):
    @function_tool(name_override="Weather")
    async def weather(city: City) -> str:
        """Today's weather in a city."""
        cities.append(city)
        return report

    return weather


async def stream(agent, text):
    """The run, and the deltas of its text."""
    run = Runner.run_streamed(agent, text)
    raw = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
    return run, [event.delta for event in raw if event.type == "response.output_text.delta"]


async def test_a_streamed_turn_equals_the_whole_one(connect, real):
    run, deltas = await stream(connect(real), QUESTION)
    whole = await Runner.run(connect(real), QUESTION)
    assert len(deltas) > 1
    assert "Paris" in run.final_output
    assert "".join(deltas) == run.final_output == whole.final_output
    assert run.context_wrapper.usage.total_tokens == whole.context_wrapper.usage.total_tokens > 0


async def test_a_named_call_makes_a_round(connect, real):
    cities = []
    tool = weather_tool(cities, REPORT)
    # Offered again, the tool would be called again: the model is too small to know when to stop.
    tool.is_enabled = lambda *_: not cities
    agent = connect(real, "Weather", tools=[tool], output_type=Weather)
    run = await Runner.run(agent, WEATHER_QUESTION)
    assert cities in (["Oslo"], ["Rome"])
    assert isinstance(run.final_output, Weather)


async def test_calls_that_the_model_chose_make_a_streamed_round(connect, scripted):
    cities = []
    agent = connect(scripted, tools=[weather_tool(cities, SCRIPTED_REPORT)])
    run, deltas = await stream(agent, TWO_CALLS)
    assert sorted(cities) == ["Oslo", "Rome"]
    assert "".join(deltas) == run.final_output == ANSWER
