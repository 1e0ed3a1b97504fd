"""/v1/embeddings and /v1/rerank without a server: bodies to token ids, and logs to replies."""

import base64
import json
import lzma
import re
import struct
from functools import cache
from hashlib import sha256

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from openai.types import CreateEmbeddingResponse, EmbeddingCreateParams

from harness import EMBEDDER, RERANKER
from tests.api.dialects.rig import JOB_ID, SMALLEST, family
from tests.api.dialects.test_parameter_docs import PAGE, rows_under
from tests.support.poolers import TEXTS, served
from tokenmill.errors import RequestError
from tokenmill.events import Ended, Pooled
from tokenmill.jobs import Job, Status
from tokenmill_api.dialects.registry import DIALECTS
from tokenmill_api.prompting import openai_tokens

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
MODELS = {EMBED: EMBEDDER, RERANK: RERANKER}
BODIES = {EMBED: {"input": "Hi"}, RERANK: {"query": "Hi", "documents": ["a", "b", "c"]}}
HELLO = [101, 7592, 2088, 102]
OPENAIS_HELLO = [15339, 1917]


def prepare(url, model=None, /, **fields):
    dialect = DIALECTS[url]
    request = dialect.parse((BODIES | SMALLEST)[url] | fields)
    return dialect.prepare(request, model or served(MODELS[url]))


def refusal(url, model=None, /, **fields):
    with pytest.raises(RequestError) as caught:
        prepare(url, model, **fields)
    assert caught.value.status == 400
    return caught.value


def renderer(url, streaming=False, **fields):
    prepared = prepare(url, **fields)
    job = Job(id=JOB_ID, prompts=prepared.prompts, params=prepared.params, model="m")
    return DIALECTS[url].renderer(job, prepared.view, None, streaming=streaming)


def pooled(choice, *values, weights=""):
    return Pooled(choice, struct.pack(f"<{len(values)}f", *values), weights)


def body_of(url, log, **fields):
    folding = renderer(url, **fields)
    assert folding.fold([*log, Ended(Status.COMPLETED)]) == []
    return folding.body(Status.COMPLETED)


@cache
def reference(name):
    tokenizer = tokenizers.Tokenizer.from_str(served(name).card.tokenizer.definition)
    tokenizer.no_padding()
    return tokenizer


@pytest.mark.parametrize(
    "fields",
    [
        {"input": "Hello world"},
        {"input": ["Hello world"]},
        {"input": HELLO},
        {"input": [HELLO]},
        {"input": [OPENAIS_HELLO]},
        {"input": HELLO[1:-1]},
        {"input": [HELLO[1:-1]], "add_special_tokens": True},
        {"input": HELLO, "add_special_tokens": True},
        {"input": HELLO, "add_special_tokens": False},
        {"input": "[CLS] hello world [SEP]", "add_special_tokens": False},
    ],
)
def test_every_form_of_an_input_gives_the_same_tokens(fields):
    assert prepare(EMBED, **fields).prompts == [HELLO]


@given(st.lists(st.text(min_size=1, max_size=20) | st.sampled_from(TEXTS[3:]), min_size=1))
def test_the_ids_that_langchain_sends_are_read_as_their_text(texts):
    ids = [openai_tokens._encoding().encode_ordinary(text) for text in texts]
    assert prepare(EMBED, input=ids).prompts == prepare(EMBED, input=texts).prompts


def test_a_long_text_that_langchain_cuts_inside_a_character_is_read():
    ids = openai_tokens._encoding().encode_ordinary("🌾" * 70)
    assert len(prepare(EMBED, input=[ids[:100], ids[100:200], ids[200:]]).prompts) == 3


def test_openais_vocabulary_is_the_one_that_tiktoken_publishes():
    digest = sha256(lzma.decompress(openai_tokens._VOCABULARY.read_bytes())).hexdigest()
    assert digest == "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7"


def test_ids_of_no_known_tokenizer_are_refused_with_the_way_out():
    bare = served(EMBEDDER).card.tokenizer.encode(TEXTS[5], add_special_tokens=False)
    for ids in (
        [bare],
        [OPENAIS_HELLO, bare],
        [HELLO, OPENAIS_HELLO],
        [OPENAIS_HELLO, [10**6]],
        [[-1]],
    ):
        assert "'add_special_tokens'" in refusal(EMBED, input=ids).message
    assert "outside the vocabulary" in refusal(EMBED, input=[101, 30522, 102]).message


@given(st.integers(0, 30), st.lists(st.integers(0, 30), min_size=1, max_size=4), st.integers(4, 50))
def test_a_pair_is_framed_typed_and_cut_as_the_models_tokenizer_does_it(query, documents, limit):
    query, documents = "mill " * query, [" rye" * count for count in documents]
    prepared = prepare(RERANK, query=query, documents=documents, truncate_prompt_tokens=limit)
    reference(RERANKER).enable_truncation(limit)
    encodings = [reference(RERANKER).encode(query, document) for document in documents]
    assert prepared.prompts == [each.ids for each in encodings]
    assert list(prepared.pooling.second_starts) == [each.type_ids.index(1) for each in encodings]


@pytest.mark.parametrize("words", [255, 3_000_000])
def test_an_input_that_is_too_long_is_named_unless_truncation_is_asked_for(words):
    texts = ["rye " * 254, "mill " * 250 + "rye " * (words - 250)]
    error = refusal(EMBED, input=texts)
    assert (error.code, error.param) == ("context_length_exceeded", "input")
    assert "256 tokens" in error.message and "'input[1]'" in error.message
    fitting = prepare(EMBED, input=[texts[0], "mill " * 250 + "rye " * 4]).prompts
    for asked in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert prepare(EMBED, input=texts, **asked).prompts == fitting


def test_token_ids_that_are_cut_keep_their_frame():
    assert prepare(EMBED, input=HELLO, truncate_prompt_tokens=3).prompts == [[101, 7592, 102]]


def test_max_tokens_per_doc_cuts_the_documents_alone():
    cut = prepare(RERANK, query="a b c", documents=["d " * 900], max_tokens_per_doc=2)
    assert cut.prompts == prepare(RERANK, query="a b c", documents=[{"text": "d d"}]).prompts


@pytest.mark.parametrize(
    ("url", "fields", "param"),
    [
        (EMBED, {"input": None}, "input"),
        (EMBED, {"input": []}, "input"),
        (EMBED, {"input": [HELLO, []]}, "input"),
        (EMBED, {"input": ["a", HELLO]}, "input"),
        (EMBED, {"input": ["a"] * 2049}, "input"),
        (EMBED, {"input": "", "add_special_tokens": False}, "input"),
        (EMBED, {"dimensions": 0}, "dimensions"),
        (EMBED, {"dimensions": 385}, "dimensions"),
        (EMBED, {"encoding_format": "int8"}, "encoding_format"),
        (EMBED, {"stream": True}, "stream"),
        (EMBED, {"prompt_name": "query"}, "prompt_name"),
        (EMBED, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (EMBED, {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        (EMBED, {"truncate_prompt_tokens": 257}, "truncate_prompt_tokens"),
        (RERANK, {"query": None}, "query"),
        (RERANK, {"query": "rye " * 509}, "documents"),
        (RERANK, {"documents": []}, "documents"),
        (RERANK, {"documents": [{"title": "a"}]}, "documents"),
        (RERANK, {"top_n": -1}, "top_n"),
    ],
)
def test_a_bad_request_is_refused_by_name(url, fields, param):
    assert refusal(url, **fields).param == param


def test_the_query_counts_against_the_limit_on_tokens_for_each_document(monkeypatch):
    monkeypatch.setattr("tokenmill_api.dialects.inputs.MAX_INPUT_TOKENS", 30)
    assert prepare(RERANK, query="rye " * 6)
    assert "at most 30 tokens" in refusal(RERANK, query="rye " * 7).message


@pytest.mark.parametrize("url", DIALECTS)
def test_a_model_that_cannot_do_it_says_where_it_can_be_used(url):
    models = {"/v1/completions": family(), EMBED: served(EMBEDDER), RERANK: served(RERANKER)}
    del models[url if url in MODELS else "/v1/completions"]
    for its_url, model in models.items():
        error = refusal(url, model)
        assert (error.code, error.param) == ("unsupported_task", "model")
        assert its_url in error.message and model.card.name in error.message


def test_embeddings_come_in_the_order_of_the_inputs_in_either_format():
    log = [pooled(1, 0.1, -2.0, weights="abc"), pooled(0, 1e-30, 3.0)]
    body = body_of(EMBED, log, input=["a", "b c"])
    reply = CreateEmbeddingResponse.model_validate(body, strict=True)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (7, 7)
    assert body["system_fingerprint"] == "fp_abc"
    vectors = [event.vector for event in reversed(log)]
    assert [struct.pack("<2f", *item.embedding) for item in reply.data] == vectors
    packed = body_of(EMBED, log, input=["a", "b c"], encoding_format="base64")["data"]
    assert [base64.b64decode(item["embedding"]) for item in packed] == vectors


def test_a_ranking_has_the_best_first_and_the_earlier_of_two_equals():
    log = [pooled(2, 0.5), pooled(0, -1.0), pooled(1, 0.5)]
    assert [each["index"] for each in body_of(RERANK, log, top_n=9)["results"]] == [1, 2, 0]
    best = {"index": 1, "relevance_score": 0.5}
    assert body_of(RERANK, log, top_n=1)["results"] == [best]
    returned = body_of(RERANK, log, top_n=1, return_documents=True)["results"]
    assert returned == [best | {"document": {"text": "b"}}]


def test_a_jobs_stream_has_a_frame_for_each_input_and_then_how_it_ended():
    log = [pooled(1, 2.0), Ended(Status.CANCELLED, "cancelled", "It was cancelled.")]
    item, failure, done = (frame[6:] for frame in renderer(EMBED, True).fold(log))
    assert json.loads(item) == {"object": "embedding", "index": 1, "embedding": [2.0]}
    assert (json.loads(failure)["error"]["code"], done) == ("cancelled", b"[DONE]\n\n")


@pytest.mark.parametrize(("url", "column"), [(EMBED, 1), (RERANK, 2)])
def test_the_docs_list_what_each_endpoint_takes_and_refuses(url, column):
    rows = rows_under("Parameters", PAGE.with_name("embeddings.md"))
    documented = {name: row[column] for row in rows for name in re.findall(r"\w+", row[0])}
    request_type = DIALECTS[url].request_type
    expected = dict.fromkeys(request_type.model_fields, "yes")
    expected |= {name: "hint" if it.reason else "label" for name, it in request_type.hints.items()}
    expected |= dict.fromkeys(request_type.refusals, "no")
    assert {name: word for name, word in documented.items() if word != "-"} == expected
    assert EmbeddingCreateParams.__annotations__.keys() <= documented.keys()
