"""What a third party's request may have: hints, ceilings, loose schemas and other spellings."""

import pytest

from tests.api.dialects.rig import (
    CHAT,
    CITY,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    RESPONSES,
    SMALLEST,
    WEATHER,
    Rig,
    family,
    refusal,
    tools_for,
    variant,
)
from tests.api.formats.rig import ask
from tokenmill.errors import RequestError
from tokenmill_api.dialects.registry import DIALECTS
from tokenmill_api.prompting.ignored import refuse

LENGTH = {RESPONSES: "max_output_tokens"}
TAGS = {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}
LOOSE = {
    "type": "object",
    "properties": {"tags": TAGS},
    "required": ["tags"],
    "propertyNames": {"maxLength": 8},
}


def strict_refusal(rig):
    with pytest.raises(RequestError) as caught:
        refuse(rig.prepared.ignored)
    assert caught.value.status == 400
    return caught.value


@pytest.mark.parametrize(
    ("url", "fields", "name"),
    [
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"reasoning_effort": "default"}, "reasoning_effort"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"service_tier": "flex"}, "service_tier"),
        (CHAT, {"verbosity": "low"}, "verbosity"),
        (CHAT, {"stream_options": {"include_obfuscation": True}}, "stream_options.include_obf"),
        (COMPLETIONS, {"priority": 3}, "priority"),
        (RESPONSES, {"reasoning": {"effort": "high"}}, "reasoning.effort"),
        (RESPONSES, {"reasoning": {"summary": "detailed"}}, "reasoning.summary"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "text.verbosity"),
        (RESPONSES, {"service_tier": "priority"}, "service_tier"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools.web_search"),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, "thinking"),
        (MESSAGES, {"output_config": {"effort": "high"}}, "output_config.effort"),
        (MESSAGES, {"context_management": {"edits": []}}, "context_management"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "a"}]}, "tools.web_search_"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_hint_changes_nothing_is_named_and_is_refused_when_strict(url, fields, name):
    rig, plain = Rig(url, seed=1, **fields), Rig(url, seed=1)
    assert (rig.job, rig.request.delivery()) == (plain.job, plain.request.delivery())
    [named] = rig.ignored
    assert named.startswith(name) and plain.ignored == []
    assert strict_refusal(rig).param == next(iter(fields))


@pytest.mark.parametrize("url", SMALLEST)
def test_a_value_that_asks_for_what_happens_anyway_is_not_named(url):
    for name, hint in DIALECTS[url].request_type.hints.items():
        for value in hint.neutral:
            assert Rig(url, **{name: value}).ignored == []


def test_a_label_is_named_but_never_refused():
    rig = Rig(CHAT, user="ada", metadata={"a": "b"}, colour="red")
    assert sorted(rig.ignored) == ["metadata", "user"]
    refuse(rig.prepared.ignored)
    assert Rig(RESPONSES, user="ada", metadata={"a": "b"}).ignored == []  # which repeats them


def test_an_effort_is_named_only_where_the_template_does_not_take_it():
    assert Rig(CHAT, family("hermes"), reasoning_effort="high").ignored == []
    picky = variant(
        template="{% if reasoning_effort is defined and reasoning_effort != 'high' %}"
        "{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}:{{ messages[0].content }}"
    )
    high, low = (Rig(CHAT, picky, reasoning_effort=effort) for effort in ("high", "low"))
    assert (high.prompt_text, high.ignored) == ("high:Hello", [])
    assert (low.prompt_text, low.ignored) == (":Hello", ["reasoning_effort"])
    assert "'low'" in strict_refusal(low).message


def test_an_effort_reaches_a_template_that_has_a_thinking_mode():
    prompts = [ask("MiniMax-M3", reasoning_effort=it).prompt_text for it in ("none", "high")]
    assert "mode: disabled" in prompts[0] and "mode: enabled" in prompts[1]


@pytest.mark.parametrize("url", SMALLEST)
def test_a_limit_past_the_context_is_a_ceiling(url):
    name = LENGTH.get(url, "max_tokens")
    rig = Rig(url, **{name: 32000})
    assert (len(rig.prompts[0]) + rig.params.max_tokens, rig.ignored) == (8192, [name])
    error = strict_refusal(rig)
    assert (error.param, error.code) == (name, "context_length_exceeded")


@pytest.mark.parametrize(("context", "least_room"), [(8192, 1024), (2048, 512), (1001, 251)])
def test_a_ceiling_needs_room_for_1024_tokens_or_a_quarter_of_the_context(context, least_room):
    model, prompt = variant(context_length=context), [5] * (context - least_room)
    assert Rig(COMPLETIONS, model, prompt=prompt, max_tokens=32000).params.max_tokens == least_room
    error = refusal(COMPLETIONS, model, prompt=[5, *prompt], max_tokens=32000)
    assert (error.param, error.code) == ("max_tokens", "context_length_exceeded")


def test_a_ceiling_does_not_cut_a_prompt_down_to_nothing():
    rig = Rig(COMPLETIONS, prompt=[5] * 9000, max_tokens=32000, truncate_prompt_tokens=-1)
    assert (len(rig.prompts[0]), rig.params.max_tokens) == (8192 - 1024, 1024)


@pytest.mark.parametrize("url", SMALLEST)
def test_an_integer_may_be_written_as_a_float(url):
    name = LENGTH.get(url, "max_tokens")
    written = Rig(url, **{name: 2.0}, seed=7.0, top_k=4.0, stop_token_ids=[5.0])
    assert written.job == Rig(url, **{name: 2}, seed=7, top_k=4, stop_token_ids=[5]).job
    assert "integer" in refusal(url, **{name: 2.5}).message
    assert "lost digits" in refusal(url, seed=1.2345678901234567e18).message


def test_an_empty_value_of_another_type_is_unset():
    gaps = {"max_tokens": "", "tool_choice": "", "logit_bias": [], "stop": {}, "tools": {}}
    gaps |= {"function_call": "", "service_tier": ""}
    assert Rig(CHAT, seed=1, reasoning_effort="", **gaps).prepared == Rig(CHAT, seed=1).prepared
    prompts = [
        Rig(CHAT, tools=tools_for(CHAT, {"name": "f", "parameters": {"properties": it}})).prompts
        for it in ([], {})
    ]
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize("role", ["user", "system"])
@pytest.mark.parametrize(
    ("url", "param"), [(CHAT, "messages"), (RESPONSES, "input"), (MESSAGES, "messages")]
)
def test_a_message_without_content_is_refused(url, param, role):
    error = refusal(url, **{param: [*HELLO, {"role": role, "content": None}]})
    assert error.message == f"'{param}[1].content' is required."


def test_instructions_do_not_stand_in_for_a_missing_input():
    assert refusal(RESPONSES, instructions="Classify.", input=None).param == "input"


@pytest.mark.parametrize("url", [CHAT, RESPONSES])
def test_a_required_call_is_held_to_what_can_be_enforced(url):
    loose = {"name": "label", "parameters": LOOSE}
    rig = Rig(url, tools=tools_for(url, WEATHER, loose), tool_choice="required")
    assert rig.ignored == ["tools.label.propertyNames", "tools.label.uniqueItems"]
    call = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'.format
    assert rig.allows(call("label", '{"tags": ["a", "a"]}'))
    assert not rig.allows(call("label", '{"tags": ["c"]}'))
    assert not rig.allows(call("weather", '{"city": "far more than twelve"}'))
    assert "uniqueItems" in rig.prompt_text
    assert "'label'" in strict_refusal(rig).message
    promised = tools_for(url, WEATHER, loose | {"strict": True})
    assert "'label'" in refusal(url, tools=promised).message


def test_only_a_strict_format_is_refused_for_what_cannot_be_enforced():
    def asking(schema, **strict):
        form = {"type": "json_schema", "json_schema": {"schema": schema, **strict}}
        return {"response_format": form}

    for url in (CHAT, COMPLETIONS):
        rig = Rig(url, **asking(TAGS))
        assert rig.ignored == ["response_format.uniqueItems"]
        assert rig.allows('["a", "a"]') and not rig.allows('["c"]')
        assert "uniqueItems" in refusal(url, **asking(TAGS, strict=True)).message
        assert Rig(url, **asking(CITY)).ignored == []
    assert Rig(CHAT, guided_json=TAGS).ignored == ["guided_json.uniqueItems"]
