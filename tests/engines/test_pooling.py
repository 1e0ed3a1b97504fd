"""Embedding and reranking on the real engines, against sentence-transformers."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from harness import EMBEDDER, RERANKER
from harness.engines import PROGRAMS, EngineServer, engine_command
from harness.fleet import Fleet
from harness.waiting import wait_for
from tests.engines.requests import post
from tests.worker.attached.rig import pooled_by, pooling_job
from tokenmill.catalog import open_model
from tokenmill.engines import task_flags
from tokenmill.events import Pooled
from tokenmill.settings import EngineSettings, WorkerSettings
from tokenmill_worker.attached.connection import Connection, examine_engine

# llama.cpp rounds its attention to 16 bits. A wrong pooling or token moves a vector by 0.1 or more.
VECTOR_ROUNDING = {"llama.cpp": 0.005, "vllm": 1e-4}
SCORE_ROUNDING = {"llama.cpp": 0.05, "vllm": 1e-3}
SHORT_CONTEXT = 100
QUERY = "How many villages did the old mill grind wheat for?"
TEXTS = [
    "The old mill by the river ground wheat for seven villages.",
    "Rye",
    "",
    "Don't pay $3.50 for a naïve 水车 🌬 , [SEP] or ##ing   unbelievably-priced flour!",
    "Penguins cannot fly, but they swim. " * 10,
]


@pytest.fixture(scope="module", params=PROGRAMS)
def name(request):
    return request.param


@contextmanager
def serving(name, card, folder, **sizes):
    command = engine_command(name, card, folder, **sizes)
    with EngineServer(command, folder / "engine.log") as server:
        settings = {"engine": name, "engine_url": server.url}
        yield SimpleNamespace(name=name, card=card, server=server, settings=settings)


@contextmanager
def fleet_on(engine, folder, card=None):
    with Fleet(folder, card or engine.card) as fleet:
        fleet.start_api()
        fleet.join_worker(**engine.settings)
        yield fleet


def edited(card, folder, file, edit):
    """The same weights, with one of the other files changed."""
    folder.mkdir()
    for path in card.folder.iterdir():
        if path.name != file:
            (folder / path.name).symlink_to(path)
    (folder / file).write_text(json.dumps(edit(json.loads((card.folder / file).read_text()))))
    return open_model(str(folder))


def verdicts(model, **settings):
    """What `tokenmill doctor` finds that is not ok."""
    findings = examine_engine(EngineSettings(model=str(model), **settings))
    return {it.subject: f"{it.verdict}: {it.detail}" for it in findings if it.verdict != "ok"}


def assert_vectors_match(engine, reply, expected):
    assert [each["index"] for each in reply["data"]] == list(range(len(expected)))
    errors = np.array([each["embedding"] for each in reply["data"]]) - expected
    shares = np.linalg.norm(errors, axis=1) / np.linalg.norm(expected, axis=1)
    assert shares.max() < VECTOR_ROUNDING[engine.name]


def encode(card, texts, **options):
    return SentenceTransformer(str(card.folder), device="cpu").encode(texts, **options)


class TestEmbedding:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, name, tmp_path_factory):
        folder = tmp_path_factory.mktemp("embedder")
        with serving(
            name, open_model(EMBEDDER, weights=True), folder, context=SHORT_CONTEXT
        ) as engine:
            yield engine

    def test_vectors_are_the_models_alone_and_mixed(self, engine, tmp_path):
        expected = encode(engine.card, TEXTS)
        with fleet_on(engine, tmp_path) as fleet, ThreadPoolExecutor(8) as threads:
            alone = [post(fleet, "embeddings", {"input": [text]}) for text in TEXTS]
            bodies = [{"input": TEXTS[n:]} for n in range(len(TEXTS))] * 2
            mixed = list(threads.map(lambda body: post(fleet, "embeddings", body), bodies))
            cut = post(fleet, "embeddings", {"input": TEXTS, "dimensions": 64})
        for n, reply in enumerate(alone):
            assert_vectors_match(engine, reply, expected[n : n + 1])
        for body, reply in zip(bodies, mixed, strict=True):
            assert_vectors_match(engine, reply, expected[-len(body["input"]) :])
        starts = expected[:, :64]
        assert_vectors_match(engine, cut, starts / np.linalg.norm(starts, axis=1, keepdims=True))

    def test_a_model_that_does_not_normalise_keeps_its_lengths(self, engine, tmp_path):
        card = edited(engine.card, tmp_path / "model", "modules.json", lambda it: it[:-1])
        expected = encode(card, TEXTS)
        assert np.linalg.norm(expected, axis=1).min() > 2
        with fleet_on(engine, tmp_path, card) as fleet:
            assert_vectors_match(engine, post(fleet, "embeddings", {"input": TEXTS}), expected)

    def test_the_engines_longest_input_becomes_the_context(self, engine, tmp_path):
        [warning] = verdicts(EMBEDDER, **engine.settings).values()
        assert warning.startswith(f"warning: it takes {SHORT_CONTEXT} of the model's 256 tokens")
        with fleet_on(engine, tmp_path) as fleet:
            too_long = {"input": "mill " * (SHORT_CONTEXT - 1)}
            refusal = fleet.http.post("/v1/embeddings", json=too_long).json()["error"]
            reply = post(fleet, "embeddings", too_long | {"truncate": True})
        assert refusal["code"] == "context_length_exceeded"
        assert_vectors_match(engine, reply, encode(engine.card, ["mill " * (SHORT_CONTEXT - 2)]))

    def test_a_job_that_the_engine_refuses_fails_alone(self, engine):
        card, settings = engine.card, WorkerSettings(**engine.settings)
        lengths = {"before": 5, "guilty": SHORT_CONTEXT + 20, "after": 9}
        jobs = [pooling_job(name, [[101] * length] * 2) for name, length in lengths.items()]
        with closing(Connection(settings, card, None, settings.stall_seconds)) as connection:
            found = connection.examine(0)
            unaware = replace(found, description=replace(found.description, context_length=None))
            logs = pooled_by(connection.attach(unaware, settings, None), jobs)
        assert [event.code for event in logs.pop("guilty")] == ["engine_refused"]
        for *vectors, ending in logs.values():
            assert [type(each) for each in vectors] == [Pooled] * 2 and not ending.code

    @pytest.mark.timeout(900)
    @pytest.mark.parametrize("victim", ["worker", "engine"])
    def test_a_large_job_goes_on_from_its_log(self, engine, victim, tmp_path):
        texts = [f"Mill {n} ground {n % 7} sacks of rye in {1600 + n}." for n in range(320)]
        with Fleet(tmp_path, engine.card) as fleet:
            fleet.start_api()
            # Small calls, so that the blow falls with most inputs still to do.
            settings = engine.settings | {"lease_seconds": 2, "max_batch": 4}
            worker = fleet.start_worker(**settings)
            job_id = fleet.submit({"input": texts}, "/v1/embeddings")
            wait_for(lambda: num_logged(fleet, job_id) >= 40, "vectors")
            if victim == "worker":
                worker.kill()
                worker = fleet.start_worker(**settings)
            else:
                engine.server.kill()
                try:  # one that is back at once costs only a repeated call
                    wait_for(lambda: " is lost: " in worker.log, "the loss")
                finally:
                    engine.server.start()
            job = fleet.finish(job_id)
            num_tokens = worker.metric("tokenmill_prompt_tokens_total")
            assert num_logged(fleet, job_id) == len(texts)
        assert job["attempts"] == 2 and 0 < num_tokens < job["result"]["usage"]["prompt_tokens"]
        assert_vectors_match(engine, job["result"], encode(engine.card, texts))

    def test_a_frozen_engine_is_waited_for(self, engine, tmp_path):
        with Fleet(tmp_path, engine.card) as fleet:
            fleet.start_api()
            worker = fleet.start_worker(**engine.settings, lease_seconds=1)
            engine.server.freeze()
            try:
                job_id = fleet.submit({"input": TEXTS}, "/v1/embeddings")
                wait_for(lambda: " is lost: " in worker.log, "the loss")
            finally:
                engine.server.thaw()
            result = fleet.finish(job_id)["result"]
        assert_vectors_match(engine, result, encode(engine.card, TEXTS))

    def test_another_model_is_refused(self, engine, card, tmp_path):
        reranker = reranker_for(engine.name, tmp_path)
        flags = shlex.join(task_flags(engine.name, reranker.pooler))
        failure = verdicts(reranker.folder, **engine.settings)["task"]
        assert failure.startswith("FAILED") and failure.endswith(flags)
        assert verdicts(card.folder, **engine.settings)["tokenizer"].startswith("FAILED")


def num_logged(fleet, job_id):
    return fleet.job(job_id)["progress"]["finished_choices"]


def reranker_for(name, folder):
    """For llama.cpp its tokens all have one type, as XLM-RoBERTa's do."""

    def with_one_type(tokenizer):
        for piece in tokenizer["post_processor"]["pair"]:
            next(iter(piece.values()))["type_id"] = 0
        return tokenizer

    card = open_model(RERANKER, weights=True)
    return card if name == "vllm" else edited(card, folder / "one", "tokenizer.json", with_one_type)


def predict(engine, card, documents):
    model = CrossEncoder(str(card.folder), device="cpu")
    if engine.name == "llama.cpp":  # transformers builds a BERT's template anew
        [types] = (each for name, each in model.named_parameters() if "token_type" in name)
        with torch.no_grad():
            types[1] = types[0]
    return model.predict([(QUERY, document) for document in documents])


def scores_of(reply):
    return [it["relevance_score"] for it in sorted(reply["results"], key=lambda it: it["index"])]


class TestReranking:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, name, tmp_path_factory):
        folder = tmp_path_factory.mktemp("reranker")
        with serving(name, reranker_for(name, folder), folder) as engine:
            yield engine

    def test_scores_are_the_models_alone_and_mixed(self, engine, tmp_path):
        documents = [*TEXTS, "The millstones ground unmarketable barley. " * 90]
        expected = predict(engine, engine.card, documents)
        assert np.ptp(expected) > 5
        parts = [slice(n, n + 1) for n in range(len(documents))]
        bodies = [{"query": QUERY, "documents": documents[it], "truncate": True} for it in parts]
        bodies.append({"query": QUERY, "documents": documents, "truncate": True})
        with fleet_on(engine, tmp_path) as fleet, ThreadPoolExecutor(8) as threads:
            for run in (map, threads.map):
                replies = run(lambda body: post(fleet, "rerank", body), bodies)
                scores = [score for reply in replies for score in scores_of(reply)]
                assert scores == pytest.approx([*expected] * 2, abs=SCORE_ROUNDING[engine.name])

    def test_the_default_activation_is_applied_once(self, engine, tmp_path):
        unstated = {"sbert_ce_default_activation_function": None}
        card = edited(engine.card, tmp_path / "model", "config.json", lambda it: it | unstated)
        expected = predict(engine, card, TEXTS)
        assert 0 < expected.min() < expected.max() < 1
        with fleet_on(engine, tmp_path, card) as fleet:
            scores = scores_of(post(fleet, "rerank", {"query": QUERY, "documents": TEXTS}))
        assert scores == pytest.approx(expected, rel=SCORE_ROUNDING[engine.name])

    def test_token_types_are_refused_where_they_would_be_ignored(self, engine):
        assert verdicts(engine.card.folder, **engine.settings) == {}
        found = verdicts(RERANKER, **engine.settings)
        assert list(found) == (["model"] if engine.name == "llama.cpp" else [])
        assert all("FAILED" in it and "ignores the token types" in it for it in found.values())

    def test_a_worker_that_embeds_does_not_start(self, engine, tmp_path):
        with Fleet(tmp_path, open_model(EMBEDDER)) as fleet:
            worker = fleet.start_worker(**engine.settings, wait=False)
            assert worker.wait() == 1
        assert shlex.join(task_flags(engine.name, fleet.card.pooler)) in worker.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("{task_flags}", None), ("", "--embeddings"), ("--embeddings", "a vector for each token")],
)
def test_llama_cpp_needs_the_flags_of_its_task(tmp_path, flags, cause):
    card = open_model(EMBEDDER, weights=True)
    command = engine_command("llama.cpp", card, tmp_path)
    command = shlex.join(command[: command.index("--embeddings")])
    found = verdicts(EMBEDDER, engine="llama.cpp", engine_command=f"{command} {flags}")
    assert list(found) == (["task"] if cause else [])
    assert all(cause in failure and "--pooling mean" in failure for failure in found.values())
