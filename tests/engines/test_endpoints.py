"""What a client gets through a real engine."""

import io
import json
import re
from collections import Counter

import pytest
import torch

from harness import MODEL
from harness.fleet import read_events
from harness.waiting import wait_for, wait_for_equal
from tests.api.batches.rig import start_chores
from tests.engines.requests import (
    FORMAT,
    TOOLS,
    assert_fits_schema,
    assert_is_likeliest,
    assert_logprobs_match,
    chat,
    complete,
    post,
)

SPLIT = "ba🦀水车"


def encode(card, text):
    return card.tokenizer.encode(text, add_special_tokens=False)


def ask_directly(engine, prompt, count):
    """The engine's own greedy text and ids."""
    if engine.name == "vllm":
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "return_token_ids": True}
        [choice] = engine.server.http.post("/v1/completions", json=body).json()["choices"]
        return choice["text"], choice["token_ids"]
    body = {"prompt": prompt, "n_predict": count, "temperature": 0, "return_tokens": True}
    reply = engine.server.http.post("/completion", json=body).json()
    return reply["content"], reply["tokens"]


def count_requests(engine):
    if engine.name == "vllm":
        metrics = engine.server.http.get("/metrics").text
        return float(re.search(r"^vllm:num_requests_running\S* (.*)", metrics, re.M)[1])
    return sum(slot["is_processing"] for slot in engine.server.http.get("/slots").json())


@pytest.mark.parametrize(
    "text",
    ["The miller's daughter", "def area(radius):", SPLIT * 4],
    ids=["prose", "code", "split"],
)
def test_greedy_text_is_the_engines_own(attached, engine, card, text):
    expected_text, expected_ids = ask_directly(engine, encode(card, text), 27)
    choice = complete(attached, text, max_tokens=27)
    assert (choice["text"], choice["token_ids"]) == (expected_text, expected_ids)
    assert SPLIT not in text or "🦀水车" in choice["text"]


def test_split_characters_keep_their_tokens_and_logprobs(attached, card, logprobs_after):
    prompt, expected = encode(card, SPLIT * 4), encode(card, SPLIT)
    body = {"prompt": prompt, "temperature": 0, "max_tokens": len(expected), "logprobs": 2}
    body |= {"return_token_ids": True, "stream": True}
    with attached.http.stream("POST", "/v1/completions", json=body) as reply:
        chunks = [data["choices"][0] for _, data in read_events(reply) if data != "[DONE]"]
    assert "".join(chunk["text"] for chunk in chunks) == SPLIT
    assert [each for chunk in chunks for each in chunk.get("token_ids") or ()] == expected
    logprobs = [
        x for chunk in chunks if chunk["logprobs"] for x in chunk["logprobs"]["token_logprobs"]
    ]
    assert_logprobs_match(logprobs_after(prompt, expected), expected, logprobs)


def test_a_reply_may_end_inside_a_character(attached, card):
    expected = encode(card, SPLIT)[:3]
    choice = complete(attached, SPLIT * 4, max_tokens=3)
    assert (choice["text"], choice["token_ids"]) == ("ba", expected)


def test_logprobs_come_only_when_asked(attached):
    worker = attached.workers[0]
    before = worker.metric("tokenmill_logprob_rows_total")
    assert complete(attached, "One", max_tokens=3)["logprobs"] is None
    assert worker.metric("tokenmill_logprob_rows_total") == before
    assert len(complete(attached, "One", max_tokens=3, logprobs=0)["logprobs"]["tokens"]) == 3


def test_prompt_logprobs_are_served_or_refused_by_name(attached, engine, card, logprobs_after):
    prompt = encode(card, "The mill grinds slowly")
    body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 1}
    reply = attached.http.post("/v1/completions", json=body)
    if engine.name == "llama.cpp":
        error = reply.json()["error"]
        assert (reply.status_code, error["param"]) == (400, "prompt_logprobs")
        assert "llama.cpp" in error["message"]
    else:
        _, *logprobs = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
        assert_logprobs_match(logprobs_after(prompt[:1], prompt[1:]), prompt[1:], logprobs)


def test_stop_strings_and_stop_tokens(attached, card):
    prompt = "1, 2, 3, 4,"
    assert complete(attached, prompt, stop=", 7")["text"] == " 5, 6"
    eos = {"logit_bias": {"2": 100}, "max_tokens": 6}
    assert complete(attached, prompt, **eos)["token_ids"] == [2]
    assert complete(attached, prompt, **eos, ignore_eos=True)["token_ids"] == [2] * 6
    *early, last = complete(attached, prompt, **eos, min_tokens=3)["token_ids"]
    assert (len(early), 2 in early, last) == (3, False, 2)


def test_allowed_tokens_and_bad_words(attached, card):
    allowed = encode(card, " red green blue")
    assert set(complete(attached, "Two", allowed_token_ids=allowed)["token_ids"]) <= set(allowed)
    text = complete(attached, "1, 2, 3, 4,", bad_words=["6,", "5"], max_tokens=8)["text"]
    assert "5" not in text and "6," not in text


def test_penalties_count_the_output_alone(attached, card, logprobs_after):
    prompt = encode(card, "the mill and the wheel and the mill and the wheel and")
    penalties = {"frequency_penalty": 0.8, "presence_penalty": 1.5}
    ids = complete(attached, prompt, max_tokens=20, **penalties)["token_ids"]
    rows = logprobs_after(prompt, ids)
    assert not torch.equal(rows.argmax(1), torch.tensor(ids))
    for place, row in enumerate(rows):
        for token_id, count in Counter(ids[:place]).items():
            row[token_id] -= 0.8 * count + 1.5
    assert_is_likeliest(rows, ids)


def test_a_penalty_that_favours_the_prompt_does_not_beat_allowed_tokens(attached):
    fields = {"frequency_penalty": -2, "allowed_token_ids": [600], "max_tokens": 2}
    assert complete(attached, [500] * 200, **fields)["token_ids"] == [600, 600]


def test_choices_differ_and_a_seed_repeats_them(attached):
    def texts(seed):
        body = {"prompt": "Once", "n": 3, "seed": seed, "top_k": 4, "max_tokens": 5}
        return [each["text"] for each in post(attached, "completions", body)["choices"]]

    assert len(set(texts(1))) > 1
    assert texts(1) == texts(1) != texts(2)


def test_a_cached_prefix_is_counted_and_salts_keep_it_apart(attached, engine):
    def cached(**fields):
        body = {"prompt": list(range(500, 700)), "max_tokens": 1} | fields
        return post(attached, "completions", body)["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert cached() == 0 and cached() >= 128
    if engine.name == "vllm":
        assert cached(cache_salt="mine") == 0
    else:
        reply = attached.http.post("/v1/completions", json={"prompt": "a", "cache_salt": "mine"})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "cache_salt")


def test_a_schema_a_pattern_and_a_tool(attached):
    def message(**fields):
        [choice] = post(attached, "chat/completions", chat(max_tokens=200, **fields))["choices"]
        return choice["message"]

    assert_fits_schema(message(response_format=FORMAT)["content"])
    pattern = "[A-Z]{3}-[0-9]{2} [a-z]{4,9}"
    assert re.fullmatch(pattern, message(structured_outputs={"regex": pattern})["content"])
    [call] = message(tools=TOOLS, tool_choice="required", parallel_tool_calls=False)["tool_calls"]
    assert_fits_schema(call["function"]["arguments"])


def test_responses_and_batches(attached):
    client = attached.client()
    options = {"model": MODEL, "input": "Say hello.", "temperature": 0, "max_output_tokens": 16}
    text = client.responses.create(**options).output_text
    start_chores(attached)
    row = {"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": options}
    file = client.files.create(file=io.BytesIO(json.dumps(row).encode()), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/responses", completion_window="24h"
    )
    output = wait_for(lambda: client.batches.retrieve(batch.id).output_file_id, "the batch")
    body = json.loads(client.files.content(output).text)["response"]["body"]
    assert text and body["output"][0]["content"][0]["text"] == text


def test_cancelling_frees_the_engine(attached, engine):
    job_id = attached.submit({"prompt": "a", "max_tokens": 1000, "n": 2, "logit_bias": {"81": 100}})
    wait_for_equal(lambda: count_requests(engine), 2, "the engine's requests")
    attached.http.post(f"/v1/jobs/{job_id}/cancel").raise_for_status()
    wait_for_equal(lambda: count_requests(engine), 0, "the engine's requests", seconds=5)
