"""docs/parameters.md against the request models, and those against the SDK's parameters."""

import re
from pathlib import Path

import pytest
from anthropic.types import message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from tests.api.dialects.rig import CHAT, COMPLETIONS, MESSAGES, OPENAI, RESPONSES, SMALLEST, Rig
from tokenmill_api import limits
from tokenmill_api.dialects.registry import DIALECTS

PAGE = Path(__file__).parents[3] / "docs" / "parameters.md"


def rows_under(heading, page=PAGE):
    section = page.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| `")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def documented(url):
    if url == MESSAGES:
        rows, column = rows_under("Parameters", PAGE.with_name("messages.md")), 1
    else:
        rows, column = rows_under("By endpoint"), 1 + OPENAI.index(url)
    pairs = [(n, row[column]) for row in rows for n in re.findall(r"\w+", row[0])]
    assert len(pairs) == len(dict(pairs))
    return {name: word for name, word in pairs if word != "-"}


@pytest.mark.parametrize("url", SMALLEST)
def test_the_table_lists_what_each_endpoint_takes_and_refuses(url):
    request_type = DIALECTS[url].request_type
    expected = dict.fromkeys(request_type.model_fields, "yes")
    expected |= {name: "hint" if it.reason else "label" for name, it in request_type.hints.items()}
    assert documented(url) == expected | dict.fromkeys(request_type.refusals, "no")


@pytest.mark.parametrize("url", SMALLEST)
def test_a_hint_changes_neither_the_prompt_nor_the_sampling(url):
    values = {"max_tool_calls": 1, "spaces_between_special_tokens": True, "store": True}
    values |= {name: {"a": "b"} for name in ("metadata", "prediction", "prompt_cache_options")}
    marked = (name for name, word in documented(url).items() if word in ("hint", "label"))
    hints = {name: values.get(name, "a") for name in marked}
    rig = Rig(url, seed=0, **hints)
    assert rig.job == Rig(url, seed=0).job
    assert set(rig.ignored) == hints.keys() and len(hints) > 5


@pytest.mark.parametrize(
    ("url", "parameters"),
    [
        (CHAT, chat_create_params.CompletionCreateParamsStreaming),
        (COMPLETIONS, completion_create_params.CompletionCreateParamsStreaming),
        (RESPONSES, response_create_params.ResponseCreateParamsStreaming),
        (MESSAGES, message_create_params.MessageCreateParamsStreaming),
    ],
)
def test_no_parameter_of_the_sdk_is_ignored(url, parameters):
    headers = {"user_profile_id", "workspace_id"}  # as which Anthropic's SDK sends them
    assert parameters.__annotations__.keys() - documented(url).keys() <= headers


def test_the_limits_are_those_in_force():
    stated = {row[0].strip("`"): int(row[1].replace(",", "")) for row in rows_under("Limits")}
    assert stated == {name: getattr(limits, name) for name in dir(limits) if name[:4] == "MAX_"}
