"""Tool rounds in a model's own format, from the SDK to a worker and back."""

import json

import pytest

from harness.fleet import Fleet
from harness.scripted import script_text
from tests.support.templates import real_templates
from tokenmill.catalog import open_model

GRANITE = "ibm-granite/granite-4.0-350m"
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
WEATHER = {"name": "get_weather", "description": "The weather in a city", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.mark.slow
def test_granite_calls_a_tool_by_itself_and_answers_from_the_result(tmp_path):
    with Fleet(tmp_path, open_model(GRANITE, weights=True), scripted=False) as fleet:
        fleet.start_api()
        fleet.start_worker()
        create = fleet.client().chat.completions.create
        model = fleet.client().models.list().data[0].id
        options = {"model": model, "tools": TOOLS, "temperature": 0, "max_tokens": 80}
        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        [asked] = create(messages=messages, tool_choice="auto", **options).choices
        [call] = asked.message.tool_calls
        assert (asked.finish_reason, asked.message.content) == ("tool_calls", None)
        assert call.function.name == "get_weather"
        assert json.loads(call.function.arguments)["city"] == "Oslo"

        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
        [answered] = create(messages=[*messages, asked.message, result], **options).choices
        assert answered.finish_reason == "stop"
        assert "17" in answered.message.content


def test_a_call_in_xml_streams_whole_across_the_loss_of_its_worker(fleet, tmp_path):
    (template := tmp_path / "coder.jinja").write_text(real_templates()["Qwen3-Coder"], "utf-8")
    fleet.start_api(chat_template=[str(template)])
    first = fleet.start_worker(step_seconds=0.02, lease_seconds=1)
    city = "12 " * 20 + '"Tromsø"'
    reply = (
        f"<tool_call>\n<function=get_weather>\n<parameter=city>\n{city}\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
    )
    client = fleet.client()
    chunks = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": script_text(reply)}],
        tools=TOOLS,
        tool_choice="required",
        stream=True,
    )
    arguments = ""
    for [choice] in (chunk.choices for chunk in chunks):
        assert not choice.delta.content
        arguments += "".join(call.function.arguments for call in choice.delta.tool_calls or ())
        if "12" in arguments and first.is_alive:
            first.kill()
            fleet.start_worker(wait=False)
    assert not first.is_alive
    assert (json.loads(arguments), choice.finish_reason) == (
        {"city": city, "days": 3},
        "tool_calls",
    )
