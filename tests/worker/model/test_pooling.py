"""Tiny models of each kind, from a request's body to its reply, beside sentence-transformers."""

import numpy as np
import pytest
import transformers

from tests.api.dialects.rig import JOB_ID
from tests.support.poolers import save_network, scores_in, sentences, served, vectors_in
from tokenmill.errors import StartupError
from tokenmill.events import Ended
from tokenmill.jobs import Job, Status
from tokenmill.settings import WorkerSettings
from tokenmill_api.dialects.registry import DIALECTS
from tokenmill_worker.engine.build import build_engine

pytestmark = pytest.mark.slow

TEXTS = [*sentences(9, longest=8), "Mixed CASE, é", "far too long " * 9]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@pytest.fixture(scope="module")
def library():
    import sentence_transformers

    return sentence_transformers


@pytest.fixture(scope="module")
def modules(library):
    return library.sentence_transformer.modules


def ask(folder, url, body, **settings):
    model, dialect = served(str(folder)), DIALECTS[url]
    prepared = dialect.prepare(dialect.parse(body | {"truncate": True}), model)
    job = Job(id=JOB_ID, prompts=prepared.prompts, params=prepared.params, pooling=prepared.pooling)
    renderer = dialect.renderer(job, prepared.view, model.card.tokenizer, streaming=False)
    engine = build_engine(model.card, WorkerSettings(**settings), "cpu")
    engine.add(job)
    log = []
    while events := engine.step():
        log += [event for _, event in events]
    assert log[-1] == Ended(Status.COMPLETED)
    renderer.fold(log)
    return renderer.body(Status.COMPLETED)


def assert_embeds_as(model, folder, settings=(), **options):
    model.save(str(folder), create_model_card=False)
    reply = ask(folder, "/v1/embeddings", {"input": TEXTS, **options}, **dict(settings))
    np.testing.assert_allclose(vectors_in(reply), model.encode(TEXTS, **options), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "auto", "mode"),
    [
        ("bert", transformers.AutoModel, MODES),
        ("roberta", transformers.AutoModelForMaskedLM, "cls"),
        ("mpnet", transformers.AutoModel, "mean"),
        ("distilbert", transformers.AutoModel, "mean"),
        ("modernbert", transformers.AutoModel, "mean"),
        ("t5", transformers.AutoModelForTextEncoding, "mean"),
        ("qwen3", transformers.AutoModelForCausalLM, "lasttoken"),
    ],
)
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_an_embedder_pools_as_its_files_say(
    tmp_path, library, modules, family, auto, mode, kernels
):
    network = modules.Transformer(save_network(tmp_path / "network", family, auto))
    model = library.SentenceTransformer(modules=[network, modules.Pooling(24, mode)], device="cpu")
    assert_embeds_as(model, tmp_path / "model", {"kernels": kernels})


@pytest.mark.parametrize("options", [{}, {"prompt_name": "query"}])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_layers_prompts_case_and_length_are_honoured(
    tmp_path, library, modules, include_prompt, options
):
    folder = save_network(tmp_path / "network", "bert")
    chain = [
        modules.Transformer(folder, max_seq_length=40, do_lower_case=True),
        modules.Pooling(24, MODES, include_prompt=include_prompt),
        modules.Dense(24 * len(MODES), 20),
        modules.LayerNorm(20),
        modules.Dropout(),
        modules.Dense(20, 12, bias=False, activation_function=None),
        modules.Normalize(),
    ]
    prompts = {"query": "Find: ", "document": "Text: "}
    model = library.SentenceTransformer(
        modules=chain, device="cpu", prompts=prompts, default_prompt_name="document"
    )
    assert_embeds_as(model, tmp_path / "model", **options)


def test_a_bare_encoder_is_pooled_as_the_library_does_by_default(tmp_path, library):
    folder = save_network(tmp_path, "bert", transformers.AutoModelForMaskedLM)
    expected = library.SentenceTransformer(folder, device="cpu").encode(TEXTS)
    reply = ask(folder, "/v1/embeddings", {"input": TEXTS, "dimensions": 5})
    np.testing.assert_allclose(vectors_in(reply), expected[:, :5], atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta", "electra", "modernbert", "qwen3"])
def test_a_reranker_scores_as_its_files_say(tmp_path, library, family):
    auto = transformers.AutoModelForSequenceClassification
    folder, query = save_network(tmp_path, family, auto, num_labels=1), "which mill grinds rye?"
    expected = library.CrossEncoder(folder, device="cpu").predict([(query, it) for it in TEXTS])
    assert expected.std() > 1e-3
    reply = ask(folder, "/v1/rerank", {"query": query, "documents": TEXTS})
    np.testing.assert_allclose(scores_in(reply), expected, atol=1e-5)


def test_a_model_that_padding_changes_gives_each_input_what_it_gets_alone(
    tmp_path, library, caplog
):
    folder = save_network(tmp_path, "convbert", embedding_size=24)
    expected = library.SentenceTransformer(folder, device="cpu").encode(TEXTS, batch_size=1)
    reply = ask(folder, "/v1/embeddings", {"input": TEXTS})
    assert "padding changes them" in caplog.text
    np.testing.assert_allclose(vectors_in(reply), expected, atol=1e-4)


def test_longrope_gives_each_input_the_frequencies_of_its_own_length(tmp_path, library, modules):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [9.0] * 6}
    options = {"rope_parameters": rope, "original_max_position_embeddings": 28}
    network = modules.Transformer(save_network(tmp_path / "network", "phi3", **options))
    model = library.SentenceTransformer(modules=[network, modules.Pooling(24, "lasttoken")])
    model.save(str(tmp_path / "model"), create_model_card=False)
    reply = ask(tmp_path / "model", "/v1/embeddings", {"input": TEXTS})
    np.testing.assert_allclose(vectors_in(reply), model.encode(TEXTS, batch_size=1), atol=1e-4)


def test_a_reranker_whose_classifier_was_not_saved_is_refused(tmp_path):
    folder = save_network(tmp_path, "bert", num_labels=1)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("BertModel", "BertForSequenceClassification"))
    with pytest.raises(StartupError, match="lacks weights, such as classifier"):
        ask(folder, "/v1/rerank", {"query": "a", "documents": ["b"]})
