import copy
import itertools
import json

import pytest
import transformers

from tests.support.checkpoints import CHAT_TEMPLATE, make_checkpoint
from tests.support.configs import SPARSE_GEMMA, with_config
from tokenmill.catalog import open_model
from tokenmill.errors import StartupError
from tokenmill.fingerprint import fingerprint
from tokenmill.model_config import context_length_of, resolve_text_config
from tokenmill.model_types import read_table
from tools import model_types

TIED = "tie_word_embeddings"
TEXT = {"vocab_size": 301, "max_position_embeddings": 900}


def card_of(folder, config, **options):
    return open_model(str(with_config(folder, config)), **options)


def assert_read_as_by_transformers(config):
    theirs = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    text = theirs.get_text_config(decoder=True)
    ours = resolve_text_config(config)
    assert transformers.CONFIG_MAPPING[ours["model_type"]] is type(text), config
    assert (ours["vocab_size"], context_length_of(ours), ours.get(TIED)) == (
        text.vocab_size,
        context_length_of(text.to_dict()),
        getattr(theirs, TIED, getattr(text, TIED, None)),
    ), config


def test_a_sparse_config_gives_its_text_model_and_keeps_its_fingerprint(tmp_path):
    card = card_of(tmp_path, SPARSE_GEMMA)
    assert (card.vocab_size, card.context_length) == (262_208, 131_072)
    assert card.eos_token_ids == {1, 106, 256}
    assert card.text_config["hidden_size"] == 64
    assert card.fingerprint == fingerprint(SPARSE_GEMMA, card.tokenizer.definition)


@pytest.mark.parametrize(
    "config",
    [
        SPARSE_GEMMA,
        {"model_type": "gpt2"},
        {"model_type": "llava", "text_config": {"vocab_size": 32_064}},
        {"model_type": "llava", "text_config": {"model_type": "qwen2", TIED: True}},
        {"model_type": "mistral3", TIED: False, "text_config": {"model_type": "ministral3"}},
        {"model_type": "qwen2_5_vl", "vocab_size": 200_000, "max_position_embeddings": 900},
        {"model_type": "qwen3_vl", "text_config": {"model_type": "qwen3_vl", TIED: True}},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_config_is_read_as_by_transformers(config):
    assert_read_as_by_transformers(config)


@pytest.mark.slow
def test_every_causal_type_has_the_defaults_of_transformers():
    assert model_types.make_table() == read_table(), "run `python -m tools.model_types`"
    types = {name: each for name, each in read_table().types.items() if each.kind == "causal"}
    for name, each in types.items():
        if "text_config" in transformers.CONFIG_MAPPING[name].sub_configs:
            text = transformers.CONFIG_MAPPING[name]().text_config.to_dict()
            for outer, inner in itertools.product([{}, {TIED: False}], [True, False]):
                if TIED in each.defaults:
                    config = {"model_type": name, "text_config": text | {TIED: inner}}
                    assert_read_as_by_transformers(config | outer)
        elif not each.text_type:
            assert_read_as_by_transformers({"model_type": name})


@pytest.mark.parametrize(
    "nested",
    [
        {"text_config": TEXT},
        {"llm_config": TEXT},
        {"language_config": TEXT},
        {"thinker_config": {"text_config": TEXT}, "talker_config": {"vocab_size": 7}},
        {"llm_config": {"model_type": "llama", "vocab_size": 301}, "max_position_embeddings": 900},
        {"model_type": "llama", "vocab_size": 301, "seq_length": 900},
        {
            "vocab_size": 301,
            "max_position_embeddings": 900,
            "original_max_position_embeddings": 100,
            "rope_scaling": {"type": "yarn", "factor": 9},
        },
        {"padded_vocab_size": 301, "seq_length": 900},
        {"vocab_size": 301, "max_sequence_length": 900},
        {"vocab_size": 301, "max_position_embeddings": None, "model_max_length": 900},
    ],
)
def test_a_model_with_code_of_its_own_may_nest_and_spell_its_sizes_otherwise(tmp_path, nested):
    card = card_of(tmp_path, {"model_type": "home"} | nested)
    assert (card.vocab_size, card.context_length) == (301, 900)


def test_an_unknown_context_is_supplied_or_else_warned_of(tmp_path, caplog):
    bloom = {"model_type": "bloom"}
    assert card_of(tmp_path, bloom, max_model_len=5000).context_length == 5000
    assert [card_of(tmp_path, TEXT, max_model_len=n).context_length for n in (99, 999)] == [99, 900]
    assert not caplog.text
    assert card_of(tmp_path, bloom).context_length == 2048
    assert "2048 tokens are assumed: give --max-model-len" in caplog.text


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "vit"}, "no language model"),
        (TEXT | {"max_position_embeddings": "long"}, "max_position_embeddings is 'long'"),
        (TEXT | {"vocab_size": -5}, "vocab_size is -5"),
        (TEXT | {"rope_scaling": "yarn"}, "RoPE parameters"),
    ],
)
def test_a_config_without_usable_sizes_names_the_cause(tmp_path, config, cause):
    with pytest.raises(StartupError, match=cause):
        card_of(tmp_path, config)


def test_a_model_without_a_tokenizer_json_is_told_how_to_get_one(tmp_path):
    (make_checkpoint(tmp_path) / "tokenizer.json").rename(tmp_path / "tekken.json")
    with pytest.raises(StartupError, match=r"no tokenizer\.json: make one .* docs/models\.md"):
        open_model(str(tmp_path))


def test_each_file_of_templates_overrides_the_older_ones(tmp_path):
    def template():
        return open_model(str(tmp_path)).tokenizer_config["chat_template"]

    make_checkpoint(tmp_path)
    assert template() == CHAT_TEMPLATE
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "processor's"}))
    assert template() == "processor's"
    (tmp_path / "chat_template.jinja").write_text("default")
    assert template() == "default"
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    assert template() == {"default": "default", "tool_use": "tools"}
    assert template() == transformers.TokenizersBackend.from_pretrained(tmp_path).chat_template
