"""Streamed and whole replies, folded from made-up logs and read as the SDK reads them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai import omit
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.dialects.rig import (
    CHAT,
    CLOCK,
    COMPLETIONS,
    RESPONSES,
    Rig,
    family,
    tools_for,
)
from tests.support import APPLE, EOS, GARDEN
from tokenmill.events import Ended, Finished, Logprobs, Prefilled, Token
from tokenmill.jobs import Status
from tokenmill_api.dialects.responses import input_items

EVENT = TypeAdapter(ResponseStreamEvent)
INCLUDE = ["message.output_text.logprobs"]
COMPLETED = Ended(Status.COMPLETED, at_ms=2000)
CALL = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
TEXTS = ["", "a", " b", "\n", '"雪\u2028', "<think>", "</think>", "<to", CALL, CALL[:44], CALL[44:]]
token_ids = st.sampled_from([EOS, APPLE, GARDEN, 10813, 116, 228])
maybe_count = st.sampled_from([None, 0, 2])


def scores(count):
    tops = st.lists(token_ids, min_size=count, max_size=count, unique=True)
    values = st.sampled_from([-0.25, -1.5, -9999.0])
    return st.builds(Logprobs, values, st.just(3), tops, st.just([-0.5, -0.75][:count]))


@st.composite
def logs(draw, job):
    """Any log that a worker and the store may write for this job."""
    params, queues = job.params, []
    scored = st.none() if params.logprobs is None else scores(params.logprobs)
    for choice in range(job.num_choices):
        token = st.builds(Token, st.just(choice), token_ids, st.sampled_from(TEXTS), scored)
        ending = Finished(choice, draw(st.sampled_from(["stop", "length"])))
        queues.append([*draw(st.lists(token, max_size=7)), ending])
    log, read = [], set()
    while any(queues):
        choice = draw(st.sampled_from([index for index, queue in enumerate(queues) if queue]))
        if (prompt := choice // params.n) not in read:
            read.add(prompt)
            count, length = params.prompt_logprobs, len(job.prompts[prompt]) - 1
            entries = None if count is None else [draw(scores(count))] * length
            log.append(Prefilled(prompt, draw(st.integers(0, length)), entries))
        log.append(queues[choice].pop(0))
    status = draw(st.sampled_from([Status.COMPLETED] * 5 + [s for s in Status if s.is_final]))
    cut = len(log) if status is Status.COMPLETED else draw(st.integers(0, len(log)))
    return [*log[:cut], Ended(status, at_ms=2000)]


def options(url):
    shared = {"return_token_ids": st.booleans(), "prompt_logprobs": maybe_count}
    tools = {"tools": st.just(tools_for(url, CLOCK)), "parallel_tool_calls": st.booleans()}
    usage = st.fixed_dictionaries(
        {"include_usage": st.just(True), "continuous_usage_stats": st.booleans()}
    )
    chunked = {"n": st.integers(1, 3), "stream_options": usage}
    prompts = st.sampled_from([["a b", "雪"], [[5, 6]]])
    own = {
        CHAT: chunked | tools | {"logprobs": st.booleans()},
        COMPLETIONS: chunked | {"logprobs": maybe_count, "echo": st.booleans(), "prompt": prompts},
        RESPONSES: tools
        | {"include": st.just(INCLUDE), "top_logprobs": maybe_count, "background": st.booleans()},
    }
    return st.fixed_dictionaries({}, optional=shared | own[url])


def draw_replies(url, data):
    rig = Rig(url, **data.draw(options(url)))
    log = data.draw(logs(rig.job))
    both = rig.renderer()
    frames = both.open() + [frame for event in log for frame in both.feed(event)]
    assert (frames, both.body(Status.QUEUED)) == (rig.frames(log), rig.whole(log))
    assert all(frame.endswith(b"\n\n") and frame.count(b"\n") <= 3 for frame in frames)
    return rig, log, rig.stream(log), json.loads(json.dumps(rig.whole(log), allow_nan=False))


def chunks_of(rig, log, stream, whole):
    """Checks how a chunked stream ends, and returns what comes before."""
    assert stream.pop() == "[DONE]"
    if log[-1].status is not Status.COMPLETED:
        assert stream.pop()["error"]["code"] == log[-1].status
    elif rig.request.stream_options.include_usage:
        assert (stream[-1]["choices"], stream[-1]["usage"]) == ([], whole["usage"])
    assert whole["usage"]["completion_tokens"] == sum(isinstance(event, Token) for event in log)
    assert {chunk["id"] for chunk in stream} <= {whole["id"]}
    for index, choice in enumerate(whole["choices"]):
        parts = parts_of(stream, index)
        reasons = [part["finish_reason"] for part in parts if part["finish_reason"]]
        assert reasons == [choice["finish_reason"]] * bool(choice["finish_reason"])
        ids = [id_ for part in parts for id_ in part.get("token_ids", [])]
        assert ids == choice.get("token_ids", [])
    return stream


def parts_of(stream, index):
    return [part for chunk in stream for part in chunk["choices"] if part["index"] == index]


@settings(max_examples=80)
@given(st.data())
def test_chat_streamed_and_whole_agree(data):
    rig, log, stream, whole = draw_replies(CHAT, data)
    state = ChatCompletionStreamState()
    for chunk in chunks_of(rig, log, stream, whole):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk, strict=True))
    if log[-1].status is Status.COMPLETED:
        ChatCompletion.model_validate(whole, strict=True)
    joined = state.current_completion_snapshot.to_dict()["choices"]
    for streamed, choice in zip(joined, whole["choices"], strict=True):
        for call in streamed["message"].get("tool_calls") or []:
            del call["index"]
            call["function"].pop("parsed_arguments", None)
        stated = [{k: v for k, v in side["message"].items() if v} for side in (streamed, choice)]
        assert stated[0] == stated[1]
        entries = [(side["logprobs"] or {"content": []})["content"] for side in (streamed, choice)]
        tokens = [e for e in log if isinstance(e, Token) and e.choice == choice["index"]]
        assert entries[0] == entries[1]
        assert [e["logprob"] for e in entries[1]] == [
            t.logprobs.logprob for t in tokens if t.logprobs
        ]
    told = [chunk["prompt_logprobs"] for chunk in stream if "prompt_logprobs" in chunk]
    assert told == ([whole["prompt_logprobs"]] if "prompt_logprobs" in whole else [])


def as_the_sdk_types_it(reply):
    """Its types lack the nulls that OpenAI sends too: in a chunk, and for an echo's first token."""
    reply = json.loads(json.dumps(reply))
    for choice in reply["choices"]:
        choice["finish_reason"] = choice["finish_reason"] or "stop"
        for column in (choice["logprobs"] or {}).values():
            column[:1] = [entry for entry in column[:1] if entry is not None]
    return Completion.model_validate(reply, strict=True)


@settings(max_examples=80)
@given(st.data())
def test_completions_streamed_and_whole_agree(data):
    rig, log, stream, whole = draw_replies(COMPLETIONS, data)
    chunks = chunks_of(rig, log, stream, whole)
    for reply in (*chunks, whole):
        as_the_sdk_types_it(reply)
    for index, choice in enumerate(whole["choices"]):
        parts = parts_of(chunks, index)
        generated = "".join(e.text for e in log if isinstance(e, Token) and e.choice == index)
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert (
            choice["text"].endswith(generated) if rig.request.echo else choice["text"] == generated
        )
        for name, column in (choice["logprobs"] or {}).items():
            assert [
                x for part in parts if part["logprobs"] for x in part["logprobs"][name]
            ] == column
        assert (parts or [{}])[0].get("prompt_logprobs") == choice.get("prompt_logprobs")


@settings(max_examples=80)
@given(st.data())
def test_responses_streamed_and_whole_agree(data):
    _, _, stream, whole = draw_replies(RESPONSES, data)
    Response.model_validate(whole, strict=True)
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in stream:
        state.handle_event(EVENT.validate_python(event, strict=True))
    assert [event["sequence_number"] for event in stream] == [*range(len(stream))]
    assert stream[-1]["response"] == whole
    done = [event["item"] for event in stream if event["type"] == "response.output_item.done"]
    assert done == whole["output"]
    for item in whole["output"]:
        deltas = [
            event for event in stream if event.get("item_id") == item["id"] and "delta" in event
        ]
        part = item["content"][0] if "content" in item else {"text": item["arguments"]}
        assert "".join(event["delta"] for event in deltas) == part["text"]
        entries = [entry for event in deltas for entry in event.get("logprobs", [])]
        assert entries == part.get("logprobs", [])


def test_no_alternative_is_lost_when_two_tokens_have_the_same_text():
    padding = [49160, 49161, 49162]  # beyond the tokenizer, so all three have no text
    log = [Prefilled(0, 0), Token(0, 49161, "", Logprobs(-2.0, 2, padding, [-1.0, -2.0, -3.0]))]
    logprobs = Rig(COMPLETIONS, logprobs=3).whole(log)["choices"][0]["logprobs"]
    assert logprobs["top_logprobs"] == [{"token_id:49160": -1.0, "": -2.0, "token_id:49162": -3.0}]


def test_tokens_can_be_named_by_id():
    log = [Prefilled(0, 0), Token(0, APPLE, " apple", Logprobs(-2.0, 2, [GARDEN], [-1.0]))]
    rig = Rig(COMPLETIONS, logprobs=1, return_tokens_as_token_ids=True)
    logprobs = rig.whole(log)["choices"][0]["logprobs"]
    assert logprobs["top_logprobs"] == [{"token_id:4480": -1.0, "token_id:11977": -2.0}]


def test_offsets_point_into_the_echoed_text():
    rig = Rig(
        COMPLETIONS, family("llama"), prompt="a雪 b", echo=True, logprobs=0, prompt_logprobs=2
    )
    score = Logprobs(-3.0, 7, [APPLE, GARDEN], [-1.0, -1.0])
    log = [Prefilled(0, 0, [score] * 4), Token(0, APPLE, " apple", Logprobs(-1.0, 1, [], []))]
    [choice] = rig.whole(log)["choices"]
    names = ["<|im_start|>", "a", r"bytes:\xe9\x9b", r"bytes:\xaa", " b", " apple"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("a雪 b apple", names)
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 1, 2, 4]
    assert choice["logprobs"]["top_logprobs"][:2] == [None, {"a": -3.0}]
    ranks = {
        entry["decoded_token"]: entry["rank"] for entry in choice["prompt_logprobs"][1].values()
    }
    assert ranks == {"a": 7, " apple": 1, " garden": 1}


def test_a_chat_echo_begins_with_the_assistants_own_text():
    begun = [{"role": "assistant", "content": "Once"}]
    rig = Rig(CHAT, messages=begun, continue_final_message=True, echo=True)
    assert rig.whole(rig.log_of(" upon"))["choices"][0]["message"]["content"] == "Once upon"


@pytest.mark.parametrize(
    ("ending", "event", "status", "error"),
    [
        ([Finished(0, "stop"), COMPLETED], "completed", "completed", None),
        ([Finished(0, "length"), COMPLETED], "incomplete", "incomplete", None),
        ([Ended(Status.CANCELLED)], "failed", "cancelled", None),
        ([Ended(Status.EXPIRED, "late", "Too late.")], "failed", "failed", "Too late."),
    ],
)
def test_a_response_tells_how_it_ended(ending, event, status, error):
    rig = Rig(RESPONSES, background=True)
    stream = rig.stream([Prefilled(0, 0), Token(0, APPLE, " apple"), *ending])
    states = [(e["type"], e["response"]["status"]) for e in stream if "response" in e]
    assert states == [
        ("response.created", "queued"),
        ("response.queued", "queued"),
        ("response.in_progress", "in_progress"),
        (f"response.{event}", status),
    ]
    assert (stream[-1]["response"]["error"] or {}).get("message") == error
    assert rig.whole([], Status.QUEUED)["status"] == "queued"


def test_a_response_continues_its_history_without_its_instructions():
    tools = tools_for(RESPONSES, CLOCK)
    first = Rig(RESPONSES, instructions="Rhyme.", input="When?", tools=tools)
    output = first.whole(first.log_of(f"<think>Hm</think>Wait.{CALL}"))["output"]
    history = input_items(first.job, first.prepared.view) + output
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "Noon"}
    second = Rig(RESPONSES, None, history, input=[result, output[1]])
    assert "Rhyme." not in second.prompt_text
    assert "When?<|im_end|>\n<|im_start|>assistant\nWait.\n<tool_call>" in second.prompt_text

    items = input_items(second.job, second.prepared.view)
    TypeAdapter(list[ResponseItem]).validate_python(items, strict=True)
    assert [item["id"] for item in items[:4]] == [item["id"] for item in history]
    assert len({item["id"] for item in items}) == 6
    assert items == input_items(second.job, second.prepared.view)
