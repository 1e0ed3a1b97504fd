"""Prompt ids: against transformers, with one BOS, and within the context."""

from datetime import datetime
from functools import cache

import pytest

from tests.api.dialects.rig import (
    CHAT,
    COMPLETIONS,
    HELLO,
    HERMES_TEMPLATE,
    LLAMA_TEMPLATE,
    RESPONSES,
    WEATHER,
    Rig,
    family,
    refusal,
    tools_for,
    variant,
)
from tokenmill.errors import RequestError
from tokenmill_api.prompting.prompts import PromptEncoder

BOS = 1
TALK = [
    {"role": "system", "content": "Be <b>brief</b> & kind."},
    {"role": "user", "content": "  Snow is 雪.\n\n", "name": "ada"},
    {"role": "assistant", "content": "So it is "},
]
FEATURES = """\
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if not message.content %}{% continue %}{% endif %}
    {% if loop.index > 5 %}{% break %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {{ {'z': message.name | default('<'), 'a': '雪'} | tojson(separators=(',', ':')) }}
    {% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{{ state.turns }} {{ mood }} {{ documents | tojson(indent=2) }} {{ tools is none }}
"""


@cache
def reference(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("template", ["", HERMES_TEMPLATE, LLAMA_TEMPLATE, FEATURES], ids=len)
@pytest.mark.parametrize(
    "options",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
    ],
    ids=str,
)
def test_prompt_ids_match_transformers(card, template, options):
    variables = {"mood": "calm", "enable_thinking": True}
    if template == FEATURES:
        options = options | {"documents": [{"title": "a", "text": "b"}]}
    expected = reference(card.folder).apply_chat_template(
        TALK, chat_template=template or None, **options, **variables
    )["input_ids"]
    model = variant(template=template)
    rig = Rig(CHAT, model, messages=TALK, chat_template_kwargs=variables, **options)
    assert rig.prompts == [expected]


@pytest.mark.parametrize("template", [HERMES_TEMPLATE, LLAMA_TEMPLATE], ids=len)
def test_a_tool_round_matches_transformers(card, template):
    def talk(arguments):
        call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
        said = {"role": "assistant", "content": "", "reasoning": "Hm", "tool_calls": [call]}
        return [*HELLO, said, {"role": "tool", "content": "Rain"}]

    tools = tools_for(CHAT, WEATHER)
    expected = reference(card.folder).apply_chat_template(
        talk({"city": "Å"}), tools=tools, chat_template=template, add_generation_prompt=True
    )["input_ids"]
    rig = Rig(CHAT, variant(template=template), messages=talk('{"city":"\\u00c5"}'), tools=tools)
    assert rig.prompts == [expected]


def test_a_template_can_ask_for_the_date():
    before = datetime.now().year
    year = Rig(CHAT, variant(template="{{ strftime_now('%Y') }}")).prompt_text
    assert before <= int(year) <= datetime.now().year


def test_tools_select_the_template_named_for_them():
    named = [
        {"name": "default", "template": "A"},
        {"name": "tool_use", "template": HERMES_TEMPLATE},
    ]
    model = variant(template=named)
    assert Rig(CHAT, model).prompt_text == "A"
    assert "Call within" in Rig(CHAT, model, tools=tools_for(CHAT, WEATHER)).prompt_text


@pytest.mark.parametrize(
    ("template", "param", "cause"),
    [
        (None, "model", "no chat template"),
        ("{% if %}", "model", "does not compile"),
        ("{{ raise_exception('Roles must alternate') }}", "messages", "Roles must alternate"),
        ("{{ messages.append(1) }}", "messages", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "messages", "unsafe"),
    ],
)
def test_a_template_that_cannot_serve_is_a_refusal_with_the_cause(template, param, cause):
    model = variant(template=template)
    error = refusal(CHAT, model)
    assert (error.param, cause in error.message) == (param, True)
    assert Rig(COMPLETIONS, model).prompt_text == "Hello"


@pytest.mark.parametrize(
    ("url", "fields"),
    [
        (CHAT, {}),
        (CHAT, {"add_special_tokens": True}),
        (CHAT, {"truncate_prompt_tokens": 3}),
        (RESPONSES, {}),
        (COMPLETIONS, {}),
        (COMPLETIONS, {"prompt": "<|im_start|>Hello"}),
        (COMPLETIONS, {"prompt": [BOS, 5]}),
        (COMPLETIONS, {"prompt": ""}),
    ],
)
def test_one_bos_on_every_route(url, fields):
    [prompt] = Rig(url, family("llama"), **fields).prompts
    assert (prompt[0], prompt.count(BOS)) == (BOS, 1)


@pytest.mark.parametrize("repeats", [20, 20_000])
def test_truncation_keeps_the_last_tokens(card, repeats):
    text = "".join(f"The mill turns {index}. " for index in range(repeats))
    whole = card.tokenizer.encode(text, add_special_tokens=False)
    for prompt in (text, whole):
        assert Rig(COMPLETIONS, prompt=prompt, truncate_prompt_tokens=9).prompts == [whole[-9:]]
        rig = Rig(COMPLETIONS, prompt=prompt, truncate_prompt_tokens=-1, max_tokens=92)
        assert rig.prompts == [whole[-8100:]]


class Metered:
    def __init__(self, tokenizer):
        self.tokenizer, self.characters = tokenizer, 0

    def encode(self, text, **options):
        self.characters += len(text)
        return self.tokenizer.encode(text, **options)


def test_a_huge_prompt_is_refused_without_being_tokenised(card):
    tokenizer = Metered(card.tokenizer)
    encoder = PromptEncoder(tokenizer, vocab_size=card.vocab_size, context_length=8192)
    with pytest.raises(RequestError, match="more than 8192") as caught:
        encoder.encode(" apple" * 2_000_000, param="prompt", add_special_tokens=True)
    assert caught.value.code == "context_length_exceeded"
    assert tokenizer.characters < 100_000


def test_a_prompt_of_long_tokens_may_fill_the_context():
    assert len(Rig(COMPLETIONS, prompt=" international" * 8191).prompts[0]) == 8191
    assert "8193 tokens" in refusal(COMPLETIONS, prompt=" international" * 8193).message
