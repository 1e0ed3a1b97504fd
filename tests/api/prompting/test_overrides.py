"""`--chat-template` and `--reply-format`."""

import logging

import pytest

from harness import MODEL
from tests.api.dialects.rig import CHAT, HERMES_TEMPLATE, WEATHER, Rig, tools_for, variant
from tokenmill.errors import StartupError
from tokenmill_api.prompting.overrides import find_reply_formats, read_chat_templates
from tokenmill_api.prompting.served import open_models

MODELS = [f"a={MODEL}", f"b={MODEL}"]
TOOLS = tools_for(CHAT, WEATHER)
OWN_TOOLS = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"


def test_each_model_gets_the_value_that_names_it_or_else_the_one_for_all(tmp_path):
    (tmp_path / "v=2.jinja").write_text(HERMES_TEMPLATE)
    (tmp_path / "own.jinja").write_text(OWN_TOOLS)
    a, b = open_models(
        MODELS,
        [],
        chat_templates=[f"b={tmp_path}/own.jinja", f"{tmp_path}/v=2.jinja"],
        reply_formats=["b=glm"],
    )
    assert "Call within" in Rig(CHAT, a, tools=TOOLS).prompt_text
    assert b.card.tokenizer_config["chat_template"] == OWN_TOOLS
    rig = Rig(CHAT, b, tools=TOOLS)
    log = rig.log_of(
        "<tool_call>weather<arg_key>city</arg_key><arg_value>1</arg_value></tool_call>"
    )
    [call] = rig.whole(log)["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": '{"city": "1"}'}


def test_a_template_as_windows_saves_it_is_the_same(tmp_path):
    path = tmp_path / "saved.jinja"
    path.write_text(HERMES_TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    assert read_chat_templates([str(path)], MODELS)["a"] == HERMES_TEMPLATE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"{% if %}", "no Jinja template"),
        ("{{ messages }}".encode("utf-16"), "in UTF-8"),
        (b"", "never reads 'messages'"),
    ],
)
def test_a_bad_template_stops_the_start(tmp_path, content, cause):
    path = tmp_path / "bad.jinja"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(StartupError, match=f"--chat-template .*bad.jinja.*{cause}"):
        read_chat_templates([str(path)], MODELS)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["qwen"], "none of these: .*qwen3_coder"),
        (["c=glm"], "names 'c', but the models are: a, b"),
        (["a=glm", "a=hermes"], "twice for a"),
    ],
)
def test_a_bad_format_stops_the_start(values, cause):
    with pytest.raises(StartupError, match=f"--reply-format .*{cause}"):
        find_reply_formats(values, MODELS)


def test_a_tool_section_of_no_known_format_is_used_with_a_warning(caplog):
    with caplog.at_level(logging.WARNING):
        variant(template=HERMES_TEMPLATE)
        assert not caplog.text
        model = variant(template=OWN_TOOLS)
    assert "--reply-format" in caplog.text
    assert Rig(CHAT, model, tools=TOOLS).prompt_text.startswith('[{"type": "function"')
