"""The conversation that every library has."""

from typing import Literal

from pydantic import BaseModel

from harness.scripted import script_text

QUESTION = "What is the capital of France?"
WEATHER_QUESTION = "What is the weather in Oslo?"
REPORT = "Rain, 9 degrees"

City = Literal["Oslo", "Rome"]

_CALL = '<tool_call>\n{"name": "Weather", "arguments": {"city": "%s"}}\n</tool_call>'
TWO_CALLS = script_text(f"{_CALL % 'Oslo'}\n{_CALL % 'Rome'}")
ANSWER = "Wet in both."
SCRIPTED_REPORT = script_text(ANSWER)
"""The scripted model gives the answer only if this result reaches its prompt."""


class Weather(BaseModel):
    """Today's weather in a city."""

    city: City


def asking(text):
    return [{"role": "user", "content": text}]
