"""The Batch API through the official SDK."""

import json

import openai
import pytest

from harness import MODEL
from harness.scripted import NAN, script_text
from harness.waiting import wait_for
from tests.api.batches.rig import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    answers,
    endless_row,
    jsonl,
    read_file,
    row,
    run_batch,
    start_batch,
    text_of,
    wait_for_batch,
)


@pytest.mark.parametrize("url", [CHAT, COMPLETIONS, RESPONSES])
def test_every_row_is_answered_in_order_with_exact_counts_and_usage(mill, client, url):
    # Early rows are the longest, so they end after later ones.
    wanted = [(f"id {n}", "word " * max(0, 12 - n) + str(n)) for n in range(40)]
    created = start_batch(client, [row(*each, url) for each in wanted], url, metadata={"a": "雪"})
    assert (created.status, created.output_file_id) == ("validating", None)
    batch = wait_for_batch(client, created)

    assert answers(client, batch) == wanted
    assert (batch.status, batch.model, batch.metadata) == ("completed", MODEL, {"a": "雪"})
    assert batch.request_counts.to_dict() == {"total": 40, "completed": 40, "failed": 0}
    assert batch.error_file_id is batch.errors is batch.failed_at is batch.cancelled_at is None
    times = [batch.created_at, batch.in_progress_at, batch.finalizing_at, batch.completed_at]
    assert times == sorted(times) and batch.expires_at == batch.created_at + 24 * 3600

    lines = read_file(client, batch.output_file_id)
    usages = [line["response"]["body"]["usage"] for line in lines]
    given, made = ("input", "output") if url == RESPONSES else ("prompt", "completion")
    assert batch.usage.input_tokens == sum(usage[f"{given}_tokens"] for usage in usages)
    assert batch.usage.output_tokens == sum(usage[f"{made}_tokens"] for usage in usages)
    assert batch.usage.total_tokens == sum(usage["total_tokens"] for usage in usages)
    cached = sum(usage[f"{given}_tokens_details"]["cached_tokens"] for usage in usages)
    assert batch.usage.input_tokens_details.cached_tokens == cached
    assert len({line["id"] for line in lines}) == 40
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"
    job_ids = {line["response"]["request_id"] for line in lines}
    assert not any(key.rpartition(":")[2] in job_ids for key in mill.store.client.scan_iter())


def test_a_row_gets_what_the_live_request_gets(mill, client):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 9}
    body |= {"seed": 7, "n": 2, "logprobs": True, "top_logprobs": 2}
    batch = run_batch(client, [{"custom_id": "a", "body": body}])
    [line] = read_file(client, batch.output_file_id)
    assert line["response"]["body"]["choices"] == mill.http.post(CHAT, json=body).json()["choices"]
    assert (line["response"]["status_code"], line["error"]) == (200, None)


def test_bad_rows_get_the_live_errors_and_the_rest_complete(mill, client):
    bad = [
        row("hot", temperature=-1),
        row("absent", model="no such model"),
        row("long", "a" * 20_000),
        row("nan", top_p=float("nan")),
        row("surrogate", stop="\ud800"),
    ]
    broken = row("broken", messages=[{"role": "user", "content": NAN}])
    rows = [row("a"), *bad, broken, row("b")]
    batch = run_batch(client, "\n".join(map(json.dumps, rows)).encode())

    assert (batch.status, answers(client, batch)) == ("completed", [("a", "a"), ("b", "b")])
    assert batch.request_counts.to_dict() == {"total": 8, "completed": 2, "failed": 6}
    *refused, failed = read_file(client, batch.error_file_id)
    for asked, line in zip(bad, refused, strict=True):
        live = mill.http.post(CHAT, content=json.dumps(asked["body"]))
        assert line["custom_id"] == asked["custom_id"] and live.is_client_error
        assert line["response"]["status_code"] == live.status_code
        assert line["response"]["body"] == live.json()
    assert (failed["custom_id"], failed["response"]["status_code"]) == ("broken", 500)


def test_a_batch_of_only_bad_rows_has_no_output_file(client):
    batch = run_batch(client, [row(str(n), temperature=-1) for n in range(300)])
    assert (batch.status, batch.output_file_id) == ("completed", None)
    assert len(read_file(client, batch.error_file_id)) == batch.request_counts.failed == 300


def test_two_batches_with_the_same_ids_get_their_own_answers(client):
    wanted = {name: [(str(n), f"{name} {n}") for n in range(30)] for name in ("red", "old")}
    started = {name: start_batch(client, [row(*each) for each in wanted[name]]) for name in wanted}
    for name, batch in started.items():
        assert answers(client, wait_for_batch(client, batch)) == wanted[name]


def test_rows_may_name_different_models(client):
    models = [MODEL, "second"] * 10
    batch = run_batch(client, [row(str(n), model=model) for n, model in enumerate(models)])
    lines = read_file(client, batch.output_file_id)
    assert [line["response"]["body"]["model"] for line in lines] == models
    assert batch.model is None


def test_a_row_continues_a_stored_response(client):
    first = client.responses.create(model=MODEL, input=script_text("remembered"), temperature=0)
    rows = [
        row(name, url=RESPONSES, input="again", previous_response_id=previous, max_output_tokens=4)
        for name, previous in [("found", first.id), ("lost", "resp_none")]
    ]
    batch = run_batch(client, rows, RESPONSES)
    [found], [lost] = (
        read_file(client, batch.output_file_id),
        read_file(client, batch.error_file_id),
    )
    assert found["response"]["body"]["usage"]["input_tokens"] > first.usage.total_tokens
    assert lost["error"]["code"] == "previous_response_not_found"


def test_results_too_large_for_redis_pass_through_storage(mill, client):
    # A response repeats its metadata, which makes it large for few tokens.
    rows = [row(str(n), url=RESPONSES, metadata={"a": "x" * 2**16}) for n in range(50)]
    batch = run_batch(client, rows, RESPONSES)
    assert client.files.retrieve(batch.output_file_id).bytes > 3 * 2**20
    assert answers(client, batch) == [(str(n), str(n)) for n in range(50)]


def test_a_slow_row_holds_up_no_other_and_cancelling_keeps_what_is_done(mill, client):
    quick = [row(f"quick {n}", url=COMPLETIONS) for n in range(40)]
    slow = [endless_row(f"slow {n}") for n in range(30)]
    batch = start_batch(client, [slow[0], *quick, *slow[1:]], COMPLETIONS)
    wait_for_batch(client, batch, lambda batch: batch.request_counts.completed == 40)
    wait_for(lambda: mill.unfinished() >= 14)
    assert mill.unfinished() <= 16
    queues = mill.http.get("/v1/fleet").json()["queues"]
    assert {queue["lane"] for queue in queues if queue["unfinished"]} == {"batch"}
    assert "batch" not in {job["lane"] for job in mill.http.get("/v1/jobs").json()["data"]}

    assert client.batches.cancel(batch.id).status == "cancelling"
    batch = wait_for_batch(client, batch)
    assert (batch.status, batch.completed_at) == ("cancelled", None)
    assert batch.cancelled_at >= batch.cancelling_at >= batch.in_progress_at
    assert answers(client, batch) == [(each["custom_id"],) * 2 for each in quick]
    errors = read_file(client, batch.error_file_id)
    assert [line["custom_id"] for line in errors] == [each["custom_id"] for each in slow]
    assert {(line["response"], line["error"]["code"]) for line in errors} == {
        (None, "batch_cancelled")
    }
    assert batch.request_counts.to_dict() == {"total": 70, "completed": 40, "failed": 30}
    assert mill.unfinished() == 0
    assert client.batches.cancel(batch.id).status == "cancelled"


def test_a_batch_expires_with_what_is_done(mill, client):
    rows = [row("quick", url=COMPLETIONS), *(endless_row(str(n)) for n in range(20))]
    batch = run_batch(client, rows, COMPLETIONS, completion_window="2s")
    assert (batch.status, batch.completed_at) == ("expired", None)
    assert batch.expired_at >= batch.expires_at == batch.created_at + 2
    done, errors = read_file(client, batch.output_file_id), read_file(client, batch.error_file_id)
    assert [line["custom_id"] for line in done + errors] == [each["custom_id"] for each in rows]
    assert all(text_of(line) == "quick" for line in done)
    assert {line["error"]["code"] for line in errors} == {"batch_expired"}
    assert mill.unfinished() == 0


def test_an_ended_batch_cannot_be_cancelled_and_its_files_expire_as_asked(client):
    expiry = {"anchor": "created_at", "seconds": 3600}
    batch = run_batch(client, [row("a")], output_expires_after=expiry)
    output = client.files.retrieve(batch.output_file_id)
    assert output.expires_at == output.created_at + 3600
    with pytest.raises(openai.ConflictError, match="completed"):
        client.batches.cancel(batch.id)


def test_an_unreadable_file_fails_with_its_lines_and_causes(client):
    content = jsonl([row("a"), row("b"), row("a"), None, row("c")])[:-20]
    batch = run_batch(client, content)
    assert (batch.status, batch.in_progress_at, batch.output_file_id) == ("failed", None, None)
    assert batch.failed_at >= batch.created_at
    assert [(error.line, error.code) for error in batch.errors.data] == [
        (3, "duplicate_custom_id"),
        (4, "invalid_json_line"),
        (5, "invalid_json_line"),
    ]


def test_a_file_from_windows_gives_the_clean_files_results(client):
    rows = [row("a"), row("雪\u2028", "b", user="one\u2028two")]
    text = jsonl(rows).decode().replace("\n", "\r\n\r\n").rstrip()
    for content in (text.encode("utf-8-sig"), text.encode("utf-16")):
        assert answers(client, run_batch(client, content)) == [("a", "a"), ("雪\u2028", "b")]


def test_batches_are_listed_newest_first_in_pages(client):
    ids = [start_batch(client, [row("a")]).id for _ in range(5)]
    page = client.batches.list(limit=2)
    assert ([batch.id for batch in page.data], page.has_more) == (ids[:-3:-1], True)
    listed = [batch.id for batch in page]
    assert listed[:5] == ids[::-1] and len(set(listed)) == len(listed)


def test_an_idempotency_key_gives_one_batch(client):
    file = client.files.create(file=("in.jsonl", jsonl([row("a")])), purpose="batch")
    asked = {"input_file_id": file.id, "completion_window": "24h"}
    asked |= {"extra_headers": {"Idempotency-Key": "tonight"}}
    first = wait_for_batch(client, client.batches.create(endpoint=CHAT, **asked))
    client.files.delete(file.id)
    assert client.batches.create(endpoint=CHAT, **asked) == first
    with pytest.raises(openai.ConflictError):
        client.batches.create(endpoint=RESPONSES, **asked)


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"endpoint": "/v1/moderations"}, 400),
        ({"endpoint": None}, 400),
        ({"completion_window": "tomorrow"}, 400),
        ({"completion_window": "31d"}, 400),
        ({"metadata": {"a": 1}}, 400),
        ({"metadata": {str(n): "" for n in range(17)}}, 400),
        ({"output_expires_after": {"anchor": "created_at", "seconds": 0}}, 400),
        ({"input_file_id": "file-}:{"}, 404),
    ],
    ids=str,
)
def test_a_bad_parameter_is_named(mill, client, fields, status):
    file = client.files.create(file=("in.jsonl", b""), purpose="batch")
    body = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"} | fields
    reply = mill.http.post("/v1/batches", json=body)
    assert (reply.status_code, [reply.json()["error"]["param"]]) == (status, list(fields))


def test_the_input_must_have_the_batch_purpose(client):
    file = client.files.create(file=("in.jsonl", jsonl([row("a")])), purpose="user_data")
    with pytest.raises(openai.BadRequestError, match="purpose"):
        client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
