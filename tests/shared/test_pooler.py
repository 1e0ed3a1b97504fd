"""What a model's files say about its task."""

import json

import pytest

from harness import EMBEDDER, MODEL, RERANKER
from tests.support.checkpoints import make_checkpoint
from tests.support.poolers import E5
from tokenmill.catalog import open_model
from tokenmill.errors import StartupError

BERT = {"model_type": "bert", "architectures": ["BertModel"]}
CLASSIFIER = BERT | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a"}}
MEAN = {"word_embedding_dimension": 72, "pooling_mode_mean_tokens": True}


def card_with(folder, config=(), modules=(), **files):
    """`modules` follow the network, each as its class and its config."""
    make_checkpoint(folder, **dict(config))
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, its_config) in enumerate(modules, 1):
        listed.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if its_config is not None:
            (folder / f"{number}_{kind}").mkdir()
            files[f"{number}_{kind}/config"] = its_config
    for name, content in (files | ({"modules": listed} if modules else {})).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return open_model(str(folder))


@pytest.mark.parametrize(
    ("name", "task", "length"),
    [(EMBEDDER, "embed", 256), (E5, "embed", 512), (RERANKER, "rerank", 512)],
)
def test_a_real_models_task_and_length_follow_from_its_files(name, task, length):
    card = open_model(name)
    assert (card.task, card.context_length) == (task, length)
    assert open_model(name, max_model_len=100).context_length == 100
    assert open_model(name, max_model_len=1000).context_length == length


def test_a_decoder_generates_unless_its_files_pool_it(tmp_path):
    last = {"embedding_dimension": 72, "pooling_mode": "lasttoken"}
    assert open_model(MODEL).task == card_with(tmp_path / "a").task == "generate"
    assert card_with(tmp_path / "b", modules=[("LogitScore", {})]).task == "generate"
    pooler = card_with(tmp_path / "c", modules=[("Pooling", last), ("Normalize", None)]).pooler
    assert (pooler.task, pooler.modes, pooler.normalizes) == ("embed", ("lasttoken",), True)


def test_an_encoder_that_states_no_pooling_gets_the_mean_and_a_warning(tmp_path, caplog):
    assert card_with(tmp_path, BERT).pooler.modes == ("mean",)
    assert "states no pooling" in caplog.text


def test_a_classifier_reranks_only_with_one_label(tmp_path):
    assert card_with(tmp_path / "a", CLASSIFIER).pooler.activation == "Sigmoid"
    assert card_with(tmp_path / "b", CLASSIFIER | {"id2label": {"0": "a", "1": "b"}}).pooler is None


def test_copies_that_pool_differently_never_take_each_others_jobs(tmp_path):
    first = {"word_embedding_dimension": 72, "pooling_mode_cls_token": True}
    heads = [[], [("Pooling", MEAN)], [("Pooling", first)], [("Pooling", MEAN), ("Normalize", {})]]
    cards = [card_with(tmp_path / str(number), modules=it) for number, it in enumerate(heads)]
    assert len({card.fingerprint for card in cards}) == len(heads)
    assert len({card.exact_fingerprint for card in cards}) == len(heads)
    respelt = [("Pooling", {"embedding_dimension": 72, "pooling_mode": "mean"})]
    assert card_with(tmp_path / "new", modules=respelt).fingerprint == cards[1].fingerprint


def test_roberta_holds_two_tokens_fewer_than_its_positions(tmp_path):
    config = {"model_type": "xlm-roberta", "architectures": ["XLMRobertaModel"], "pad_token_id": 1}
    assert card_with(tmp_path, config | {"max_position_embeddings": 514}).context_length == 512


@pytest.mark.parametrize(
    ("modules", "cause"),
    [
        ([("Pooling", None)], "no config.json for its module '1_Pooling'"),
        ([("Pooling", {"pooling_mode": "median"})], "config.json is not valid.*median"),
        ([("Pooling", MEAN), ("Router", {})], "'2_Router' is not implemented"),
        ([("WeightedLayerPooling", {}), ("Pooling", MEAN)], "modules are Transformer, Weighted"),
        ([("Dense", {"out_features": 8})], "modules are Transformer, Dense"),
        (
            [("Pooling", MEAN), ("Dense", {"out_features": 8, "activation_function": "os.abort"})],
            "activation 'os.abort'",
        ),
    ],
)
def test_a_head_that_would_give_other_vectors_is_refused(tmp_path, modules, cause):
    with pytest.raises(StartupError, match=cause):
        card_with(tmp_path, BERT, modules)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config_sentence_transformers": {"truncate_dim": 8}}, "truncate_dim"),
        ({"sentence_bert_config": {"processing_kwargs": {"text": {}}}}, "processing_kwargs"),
        ({"sentence_bert_config": {"modality_config": {"message": {}}}}, "chat template"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(tmp_path, files, cause):
    with pytest.raises(StartupError, match=cause):
        card_with(tmp_path, BERT, [("Pooling", MEAN)], **files)
