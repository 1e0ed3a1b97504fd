"""Faults that users of other servers have met, tried through HTTP with the official client."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tokenizers
from safetensors.numpy import save_file
from tokenizers import decoders, normalizers

from harness import MODEL
from harness.fleet import Fleet
from harness.scripted import script, script_text
from tests.support import APPLE, EOS, GARDEN
from tokenmill.catalog import open_model

# The SDK marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

INCLUDE = ["message.output_text.logprobs"]
CLOCK = {"type": "function", "function": {"name": "clock"}}
EMOJI = [10813, 116, 228]


def force(token_id):
    return {"temperature": 0, "logit_bias": {str(token_id): 100}}


def chat(fleet, content="Hello", **options):
    options = {"messages": [{"role": "user", "content": content}]} | options
    return fleet.client().chat.completions.create(model=MODEL, **options)


def complete(fleet, prompt="Hello", **options):
    return fleet.client().completions.create(model=MODEL, prompt=prompt, **options)


def choices_of(stream):
    return [choice for chunk in stream for choice in chunk.choices]


def entries_of(choices):
    return [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]


def text_and_reasons(fleet, stream, **options):
    reply = complete(fleet, stream=stream, **options)
    choices = choices_of(reply if stream else [reply])
    reasons = [choice.finish_reason for choice in choices if choice.finish_reason]
    return "".join(choice.text for choice in choices), reasons


def slowly(stream):
    for chunk in stream:
        yield chunk
        time.sleep(0.03)


def test_streamed_logprobs_equal_the_whole_replys(real):
    options = {"logprobs": True, "top_logprobs": 3, "top_p": 0.5, "seed": 1, "max_tokens": 8}
    whole = entries_of(chat(real, **options).choices)
    assert entries_of(choices_of(chat(real, stream=True, **options))) == whole
    assert entries_of(choices_of(slowly(chat(real, stream=True, **options)))) == whole
    values = [tuple(top.logprob for top in entry.top_logprobs) for entry in whole]
    assert len(set(values)) == len(values) > 1
    assert all(0 > first >= second >= third > -30 for first, second, third in values)


def test_top_logprobs_without_include_cost_nothing_and_are_echoed(scripted):
    def rows():
        return scripted.workers[0].metric("tokenmill_logprob_rows_total")

    def respond(**options):
        options |= {"model": MODEL, "input": "Hi", "max_output_tokens": 4}
        return scripted.client().responses.create(**options)

    before = rows()
    for options in ({}, {"top_logprobs": None}, {"top_logprobs": 0}, {"top_logprobs": 3}):
        response = respond(**options)
        assert response.to_dict()["top_logprobs"] == options.get("top_logprobs")
        assert not response.output[0].content[0].logprobs
    assert rows() == before
    entries = respond(top_logprobs=3, include=INCLUDE).output[0].content[0].logprobs
    assert [len(entry.top_logprobs) for entry in entries] == [3] * 4
    assert rows() == before + 4


def test_zero_alternatives_still_give_the_chosen_tokens_value(scripted):
    logprobs = complete(scripted, logprobs=0, max_tokens=2).choices[0].logprobs
    assert [value < 0 for value in logprobs.token_logprobs] == [True, True]
    entries = entries_of(chat(scripted, logprobs=True, max_tokens=2).choices)
    assert [(entry.logprob < 0, entry.top_logprobs) for entry in entries] == [(True, [])] * 2
    assert chat(scripted, logprobs=False, top_logprobs=0, max_tokens=2).choices[0].logprobs is None


@pytest.mark.parametrize("options", [{}, {"stop": "END"}, {"tools": [CLOCK]}], ids=str)
@pytest.mark.parametrize("stream", [False, True])
def test_each_token_of_a_character_has_its_entry(scripted, options, stream):
    reply = chat(scripted, script(EMOJI), logprobs=True, max_tokens=3, stream=stream, **options)
    entries = entries_of(choices_of(reply if stream else [reply]))
    assert [entry.bytes for entry in entries] == [[240, 159], [166], [138]]


def test_a_response_has_those_entries_too_and_one_for_eos(scripted):
    tools = [{"type": "function", "name": "clock"}]
    options = {"model": MODEL, "input": script(EMOJI), "include": INCLUDE, "tools": tools}
    [part] = scripted.client().responses.create(**options).output[0].content
    assert part.text == "🦊"
    expected = [[240, 159], [166], [138], [*b"<|im_end|>"]]
    assert [entry.bytes for entry in part.logprobs] == expected


@pytest.mark.parametrize(
    ("token_ids", "text"),
    [
        ([81, 44846, 120, 30866, 126, 136, 278], "a雪 鱻 b"),
        ([3297, 339, 536, 304, 982, 1673], " , I do n't ."),
    ],
)
def test_text_is_neither_split_nor_tidied(scripted, token_ids, text):
    deltas = [c.delta.content for c in choices_of(chat(scripted, script(token_ids), stream=True))]
    assert "".join(filter(None, deltas)) == text
    assert chat(scripted, script(token_ids)).choices[0].message.content == text
    assert complete(scripted, script(token_ids)).choices[0].text == text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [2, 10])
def test_a_stop_string_may_span_tokens(scripted, stream, max_tokens):
    options = force(APPLE) | {"stop": "le app", "max_tokens": max_tokens}
    assert text_and_reasons(scripted, stream, **options) == (" app", ["stop"])


def test_text_held_for_a_stop_string_is_released_at_the_end(scripted):
    options = force(APPLE) | {"stop": " apple pie", "max_tokens": 3}
    assert text_and_reasons(scripted, True, **options) == (" apple apple apple", ["length"])


def test_seeded_choices_differ_and_repeat_by_index(scripted):
    def texts():
        return [choice.text for choice in complete(scripted, n=3, seed=0).choices]

    first = texts()
    assert len(set(first)) == 3
    assert texts() == first


def test_choices_of_different_lengths_each_finish_once(scripted):
    prompts = [script(range(1000, 1000 + length - 1)) for length in (1, 5, 9)]
    choices = choices_of(complete(scripted, prompts, logprobs=0, stream=True))
    for index, length in enumerate((1, 5, 9)):
        own = [choice for choice in choices if choice.index == index]
        assert [choice.finish_reason for choice in own] == [None] * length + ["stop"]


def test_each_row_of_a_batch_equals_its_run_alone(real):
    requests = [
        {"seed": 5, "max_tokens": 12},
        {"seed": 6, "max_tokens": 4, "logprobs": 5},
        {"max_tokens": 8, "logprobs": 1} | force(GARDEN),
        {"seed": 7, "max_tokens": 3, "prompt": "Once upon a time " * 12},
    ]
    alone = [complete(real, **options).choices for options in requests]
    with ThreadPoolExecutor(5) as threads:
        unseeded = threads.submit(complete, real, max_tokens=16, extra_body={"ignore_eos": True})
        together = list(threads.map(lambda options: complete(real, **options).choices, requests))
    assert unseeded.result().usage.completion_tokens == 16
    assert together == alone
    assert alone[0][0].logprobs is None
    assert alone[2][0].text == " garden" * 8


def test_null_and_empty_values_are_as_if_absent(scripted):
    greedy = {"temperature": 0, "max_tokens": 5}
    nulls = dict.fromkeys(["stop", "seed", "n", "tool_choice"])
    empty = {"tools": [], "logit_bias": {}, "stream_options": {"include_usage": True}}
    assert chat(scripted, **greedy, **nulls, **empty).choices == chat(scripted, **greedy).choices


def test_every_spelling_of_a_message_gives_the_plain_prompt(scripted, card):
    def prompt(*messages):
        options = {"max_tokens": 1, "extra_body": {"return_token_ids": True}}
        return card.tokenizer.decode(chat(scripted, messages=messages, **options).prompt_token_ids)

    user = {"role": "user", "content": "Hello there"}
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": " there"}]
    assert prompt(user | {"content": parts}) == prompt(user)
    assert prompt(user | {"role": "developer"}, user) == prompt(user | {"role": "system"}, user)
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    called = prompt(user, {"role": "assistant", "content": None, "tool_calls": [call]})
    assert "clock" in called
    assert "None" not in called
    with pytest.raises(openai.BadRequestError, match="image_url"):
        prompt(user | {"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]})


def test_the_smallest_temperatures_and_top_p_are_greedy_and_harm_no_neighbour(scripted):
    def text(options):
        return complete(scripted, max_tokens=8, **options).choices[0].text

    tiny = [{"temperature": 1e-4}, {"temperature": 1e-40}, {"temperature": 1e-300}, {"top_p": 1e-9}]
    expected = [text({"temperature": 0})] * 4 + [text({"seed": 3})]
    with ThreadPoolExecutor(5) as threads:
        assert list(threads.map(text, [*tiny, {"seed": 3}])) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {"49152": 1}},
        {"logit_bias": {"-1": 1}},
        {"logit_bias": {"x": 1}},
        {"prompt": [49152]},
        {"seed": 2**64},
        {"prompt": "a\ud83d"},
        {"prompt": [5] * 8193, "stream": True},
        {"logits_processors": ["os.system"]},
    ],
    ids=lambda fields: ascii(fields)[:30],
)
def test_a_bad_request_is_refused_by_name_and_nothing_is_queued(scripted, fields):
    def jobs():
        return {job["id"] for job in scripted.http.get("/v1/jobs").json()["data"]}

    before = jobs()
    reply = scripted.http.post("/v1/completions", content=json.dumps({"prompt": "Hi"} | fields))
    assert (reply.status_code, reply.headers["content-type"]) == (400, "application/json")
    assert reply.json()["error"]["param"] == next(iter(fields))
    assert jobs() <= before


@pytest.mark.parametrize(("token_ids", "text"), [([APPLE, GARDEN], " apple garden"), ([EOS], "")])
def test_the_sdk_reads_every_event_of_a_response(scripted, token_ids, text):
    with scripted.client().responses.stream(model=MODEL, input=script(token_ids)) as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *["output_text.delta"] * len(text.split()),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    ids = {event.item.id if hasattr(event, "item") else event.item_id for event in events[2:-1]}
    assert (ids, response.output_text) == ({response.output[0].id}, text)
    assert events[0].response.id == response.id


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """A fleet whose tokenizer adds a BOS and writes a space as ▁. Its template writes a BOS too."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    specials = ["<unk>", "<s>", "</s>"]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", ",", "▁,", ".", "▁."]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    model = tokenizers.models.BPE(vocabulary, [("▁", ","), ("▁", ".")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens(specials)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    backend.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(pieces)}))
    save_file({"unused": np.zeros(1)}, folder / "model.safetensors")
    with Fleet(tmp_path_factory.mktemp("fleet"), open_model(str(folder))) as fleet:
        fleet.start_api()
        fleet.start_worker(kernels="torch")
        yield fleet


def test_a_sentencepiece_reply_keeps_its_spaces(sentencepiece):
    prompt = script_text(", I do n't .")  # the tokenizer puts a space before it
    assert complete(sentencepiece, prompt, max_tokens=30).choices[0].text == " , I do n't ."
    assert chat(sentencepiece, prompt).choices[0].message.content == " , I do n't ."


def test_one_bos_on_every_route(sentencepiece):
    ids = {"extra_body": {"return_token_ids": True}}
    responses, messages = sentencepiece.client().responses, [{"role": "user", "content": "Hi"}]
    prompts = [
        chat(sentencepiece, max_tokens=1, **ids).prompt_token_ids,
        complete(sentencepiece, "Hi", **ids).choices[0].prompt_token_ids,
        complete(sentencepiece, "<s>Hi", **ids).choices[0].prompt_token_ids,
        responses.create(model=MODEL, input="Hi", max_output_tokens=1, **ids).prompt_token_ids,
        sentencepiece.http.post("/tokenize", json={"prompt": "<s>Hi"}).json()["tokens"],
        sentencepiece.http.post("/tokenize", json={"messages": messages}).json()["tokens"],
    ]
    assert [(prompt[0], prompt.count(1)) for prompt in prompts] == [(1, 1)] * 6
