"""Embeddings and reranking on real weights, through a store, a front end, chores and workers."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import numpy as np
import openai
import pytest

from harness import EMBEDDER, RERANKER
from harness.fleet import Fleet, read_events
from harness.waiting import wait_for
from tests.api.batches.rig import read_file, run_batch, start_batch, start_chores, wait_for_batch
from tests.support.poolers import E5, TEXTS, scores_in, sentences, vectors_in
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.catalog import open_model, pool_for

pytestmark = pytest.mark.slow

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
QUERY = "How does a mill grind grain?"
CLOSE = {"atol": 1e-4, "rtol": 0}


@cache
def flag(name):
    return f"{name}={open_model(name, weights=True).folder}"


@cache
def reference(name):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    return (CrossEncoder if name == RERANKER else SentenceTransformer)(name, device="cpu")


@contextmanager
def fleet_of(folder, card, *names, **settings):
    with Fleet(folder, card, scripted=False) as fleet:
        fleet.start_api(model=[*map(flag, names)], **settings)
        start_chores(fleet, model=[*map(flag, names)], wait=False)
        yield fleet


@pytest.fixture(scope="module")
def mill(tmp_path_factory, card):
    names = EMBEDDER, E5, RERANKER
    with fleet_of(tmp_path_factory.mktemp("pooling"), card, *names) as fleet:
        for name in names:
            fleet.start_worker(model=flag(name), wait=False)
        yield fleet


def ask(fleet, name, texts, **fields):
    if name == RERANKER:
        body = {"model": name, "query": QUERY, "documents": texts, **fields}
        return np.array(scores_in(fleet.http.post(RERANK, json=body).raise_for_status().json()))
    reply = fleet.client().embeddings.create(model=name, input=texts, extra_body=fields)
    return vectors_in(reply.model_dump())


def num_vectors(fleet, job_id):
    return fleet.job(job_id)["progress"]["finished_choices"]


def expected(name, texts):
    model = reference(name)
    return model.predict([(QUERY, it) for it in texts]) if name == RERANKER else model.encode(texts)


@pytest.mark.parametrize("name", [EMBEDDER, E5, RERANKER])
def test_results_match_sentence_transformers_alone_and_in_a_mixed_batch(mill, name):
    texts = [*TEXTS, "The miller ground rye all winter. " * 90]
    wanted = expected(name, texts)
    alone = [ask(mill, name, [text], truncate=True)[0] for text in texts]
    np.testing.assert_allclose(alone, wanted, **CLOSE)

    [worker] = (it for it in mill.workers if f"loading {name} " in it.log)
    steps = worker.metric("tokenmill_engine_steps_total")
    requests = [[index % 7] for index in range(24)] + [list(range(len(texts))), [6, 0, 7]]
    with ThreadPoolExecutor(len(requests)) as clients:
        worker.freeze()  # so that the jobs are claimed together
        calls = [
            clients.submit(ask, mill, name, [texts[index] for index in each], truncate=True)
            for each in requests
        ]
        stream = pool_key(pool_for(flag(name)), Kind.QUEUE, "interactive")
        try:
            wait_for(lambda: mill.store.client.xlen(stream) == len(requests), "the jobs")
        finally:
            worker.thaw()
    for indexes, call in zip(requests, calls, strict=True):
        np.testing.assert_allclose(call.result(), wanted[indexes], **CLOSE)
    assert worker.metric("tokenmill_engine_steps_total") - steps < len(requests) / 2


def test_the_openai_sdk_gets_floats_base64_and_shorter_vectors(mill):
    create = mill.client().embeddings.create
    usual = create(model=EMBEDDER, input=TEXTS[0])
    assert create(model=EMBEDDER, input=TEXTS[0], encoding_format="float").data == usual.data
    ids = reference(EMBEDDER).tokenizer.encode(TEXTS[0])
    assert create(model=EMBEDDER, input=ids).data == usual.data
    assert (usual.usage.prompt_tokens, usual.model) == (len(ids), EMBEDDER)
    start = np.array(usual.data[0].embedding[:64])
    short = create(model=EMBEDDER, input=TEXTS[0], dimensions=64).data[0].embedding
    np.testing.assert_allclose(short, start / np.linalg.norm(start), atol=1e-6)
    with pytest.raises(openai.BadRequestError, match="It can make embeddings"):
        mill.client().chat.completions.create(
            model=EMBEDDER, messages=[{"role": "user", "content": "Hi"}]
        )
    assert [each.task for each in mill.client().models.list()] == ["embed", "embed", "rerank"]


@pytest.mark.parametrize(
    ("url", "body", "field"),
    [
        (EMBED, {"model": EMBEDDER, "input": TEXTS}, "data"),
        (RERANK, {"model": RERANKER, "query": QUERY, "documents": TEXTS}, "results"),
    ],
)
def test_a_job_a_batch_row_and_a_repeat_give_what_a_request_does(mill, url, body, field):
    key = {"idempotency-key": url}
    direct, again = (mill.http.post(url, json=body, headers=key) for _ in range(2))
    assert (again.headers["x-job-id"], again.content) == (
        direct.headers["x-job-id"],
        direct.content,
    )
    items = direct.json()[field]

    job = mill.finish(mill.submit(body, url))
    assert (job["lane"], job["progress"]["finished_choices"]) == ("background", len(TEXTS))
    assert job["result"][field] == items
    with mill.http.stream("GET", f"/v1/jobs/{job['result']['id']}/events") as response:
        *streamed, done = (data for _, data in read_events(response))
    assert (sorted(streamed, key=items.index), done) == (items, "[DONE]")

    too_long = body | dict.fromkeys({"input", "query"} & body.keys(), "rye " * 600)
    rows = [{"custom_id": name, "body": it} for name, it in {"a": too_long, "b": body}.items()]
    batch = run_batch(client := mill.client(), rows, url)
    [good], [bad] = (read_file(client, it) for it in (batch.output_file_id, batch.error_file_id))
    assert good["response"]["body"][field] == items
    assert (bad["custom_id"], bad["error"]["code"]) == ("a", "context_length_exceeded")
    assert batch.usage.input_tokens == direct.json()["usage"]["prompt_tokens"]


def test_a_vector_is_stored_in_a_third_more_than_its_float32_values(mill):
    reply = mill.http.post(EMBED, json={"model": EMBEDDER, "input": sentences(50)})
    log = pool_key(pool_for(flag(EMBEDDER)), Kind.LOG, reply.headers["x-job-id"])
    stored = sum(len(value) for _, it in mill.store.client.xrange(log) for value in it.values())
    assert 50 * 384 * 4 < stored < 50 * 384 * 4 * 1.35 < len(reply.content) / 3


def test_a_tenant_has_its_own_limit_usage_and_idempotency_keys(mill):
    keys = {"api_keys": ["ada:key", "bo:other"], "tenant_tokens_per_minute": ["300"]}
    api = mill.start_api(model=[flag(EMBEDDER)], **keys)
    mill.apis.insert(0, mill.apis.pop())
    ada, bo = (api.client(api_key=key).embeddings for key in ("key", "other"))
    asked = {"model": EMBEDDER, "input": ["rye " * 98] * 2}
    replies = [it.create(**asked, extra_headers={"idempotency-key": "a"}) for it in (ada, ada, bo)]
    assert replies[0].id == replies[1].id != replies[2].id
    with pytest.raises(openai.RateLimitError, match="300 tokens a minute"):
        ada.create(model=EMBEDDER, input="rye " * 99)
    [used] = api.http.get("/v1/usage", headers={"authorization": "Bearer key"}).json()["data"]
    assert (used["requests"], used["prompt_tokens"], used["output_tokens"]) == (1, 200, 0)


def test_a_large_job_goes_on_from_the_inputs_that_its_dead_workers_logged(tmp_path, card):
    texts, num_logged = sentences(2048, longest=24), 0
    with fleet_of(tmp_path, card, EMBEDDER, max_attempts=2) as fleet:
        job_id = fleet.submit({"input": texts}, EMBED)
        for _ in range(2):  # which would use up the attempts of a job that made no progress
            worker = fleet.start_worker(model=flag(EMBEDDER), lease_seconds=2)
            wait_for(lambda n=num_logged: num_vectors(fleet, job_id) > n, "vectors")
            worker.kill()
            wait_for(lambda: fleet.job(job_id)["status"] != "in_progress", "the failover")
            num_logged = num_vectors(fleet, job_id)
        last = fleet.start_worker(model=flag(EMBEDDER))
        with fleet.http.stream("GET", f"/v1/jobs/{job_id}/events") as response:
            order = [data["index"] for _, data in read_events(response) if data != "[DONE]"]
        job, read_again = fleet.job(job_id), last.metric("tokenmill_prompt_tokens_total")
    assert (job["attempts"], sorted(order)) == (3, list(range(len(texts))))
    lengths = [len(ids) for ids in reference(EMBEDDER).tokenizer(texts)["input_ids"]]
    assert read_again == sum(lengths[index] for index in order[num_logged:]) > 0
    vectors = vectors_in(job["result"])
    np.testing.assert_allclose(vectors[::10], expected(EMBEDDER, texts[::10]), **CLOSE)


def test_killing_the_worker_in_a_batch_of_10000_rows_gives_each_row_once(tmp_path, card):
    distinct = sentences(101, longest=2)
    rows = [
        {"custom_id": str(number), "url": EMBED, "body": {"input": distinct[number % 101]}}
        for number in range(10_000)
    ]
    with fleet_of(tmp_path, card, EMBEDDER) as fleet:
        batch = start_batch(client := fleet.client(), rows, EMBED)
        for done in (2000, 6000):
            worker = fleet.start_worker(model=flag(EMBEDDER), lease_seconds=2)
            wait_for_batch(client, batch, lambda it, n=done: it.request_counts.completed >= n)
            wait_for(lambda it=worker: fleet.live_workers()[it.pid]["running_jobs"], "its rows")
            worker.kill()
        assert client.batches.retrieve(batch.id).status == "in_progress"
        fleet.start_worker(model=flag(EMBEDDER))
        batch = wait_for_batch(client, batch)
        lines = client.files.content(batch.output_file_id).content.splitlines()
        [used] = fleet.http.get("/v1/usage").json()["data"]
    assert (batch.status, batch.error_file_id, len(lines)) == ("completed", None, len(rows))
    wanted, num_tokens = expected(EMBEDDER, distinct), 0
    for number, line in enumerate(map(json.loads, lines)):
        [vector] = vectors_in(body := line["response"]["body"])
        assert line["custom_id"] == str(number)
        assert abs(vector - wanted[number % 101]).max() < 1e-4
        num_tokens += body["usage"]["prompt_tokens"]
    assert (used["requests"], used["prompt_tokens"]) == (len(rows), num_tokens)
