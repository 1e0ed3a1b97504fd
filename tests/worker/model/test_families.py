"""What the registry makes of a config.json, and the text models of multimodal checkpoints."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support import checkpoints
from tests.support.checkpoints import BASE_CONFIG, LONGROPE, make_checkpoint
from tests.worker.model.driver import load, logits_alone, random_tokens
from tokenmill.errors import StartupError
from tokenmill_worker.loading.loader import NativeModel
from tokenmill_worker.model.architecture import read_architecture, why_not_native
from tokenmill_worker.model.families.registry import FAMILIES, MULTIMODAL

VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
PAIRS = [(outer, text) for outer, texts in MULTIMODAL.items() for text in texts]


def config_of(family, **changes):
    return {"model_type": family} | BASE_CONFIG | checkpoints.FAMILIES[family] | changes


def spelled_out(config):
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(config))).to_dict()


def test_every_family_has_a_tiny_checkpoint():
    assert set(FAMILIES) == set(checkpoints.FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_field_that_is_left_out_means_what_it_does_to_transformers(family):
    sparse = {"model_type": family}
    assert read_architecture(sparse) == read_architecture(spelled_out(sparse))


def test_a_multimodal_gemma_may_state_only_what_differs_from_the_defaults():
    text = {"num_hidden_layers": 13, "sliding_window": 512, "hidden_size": 1280}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 4.0}
    sparse = {"model_type": "gemma3", "text_config": text}
    architecture = read_architecture(sparse)
    assert why_not_native(sparse) is None
    assert architecture == read_architecture(spelled_out(sparse))
    assert architecture.windows == ((512,) * 5 + (None,)) * 2 + (512,)
    assert architecture.ropes == ((0,) * 5 + (1,)) * 2 + (0,)


def check_text_model(folder, outer, text, *, tied, **saving):
    """Has transformers build a multimodal model around a tiny checkpoint, and write it."""
    tensors = load_file(
        make_checkpoint(folder, text, tie_word_embeddings=tied) / "model.safetensors"
    )
    config = transformers.AutoConfig.for_model(
        outer,
        text_config=config_of(text, tie_word_embeddings=tied),
        vision_config=dict(VISION),
        tie_word_embeddings=tied,
    )
    network = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    head = tensors.pop("lm_head.weight", tensors["model.embed_tokens.weight"])
    network.lm_head.load_state_dict({"weight": head})
    network.get_decoder().load_state_dict({k.removeprefix("model."): v for k, v in tensors.items()})
    network.save_pretrained(folder, **saving)
    model, tokens = load(folder), random_tokens(50)
    assert isinstance(model, NativeModel)
    with torch.no_grad():
        expected = network.eval()(input_ids=torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(logits_alone(model, tokens), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("outer", "text"), PAIRS)
def test_the_text_model_of_a_multimodal_checkpoint_matches_transformers(tmp_path, outer, text):
    check_text_model(tmp_path, outer, text, tied=False)


@pytest.mark.parametrize(
    ("is_original", "root"), [(True, "language_model.model"), (False, "model.language_model")]
)
def test_a_multimodal_gemma_is_read_under_either_naming(tmp_path, is_original, root):
    check_text_model(tmp_path, "gemma3", "gemma3_text", tied=True, save_original_format=is_original)
    assert f"{root}.norm.weight" in load_file(tmp_path / "model.safetensors")


def test_a_head_of_its_own_is_used_although_the_config_ties_it(tmp_path):
    """A `mistral3` config that says nothing of it has `tie_word_embeddings` by default."""
    expected = logits_alone(load(make_checkpoint(tmp_path, "mistral")), [1, 2, 3])
    config = {"model_type": "mistral3", "text_config": config_of("mistral")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_architecture(config).tied_embeddings
    assert torch.equal(logits_alone(load(tmp_path), [1, 2, 3]), expected)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (config_of("granitemoehybrid", num_local_experts=4), "mixture of experts"),
        (config_of("granitemoehybrid", layer_types=["attention", "mamba"]), "type 'mamba'"),
        (config_of("granitemoehybrid", layer_types=None), "Mamba layers"),
        (config_of("gemma3_text", final_logit_softcapping=30.0), "final_logit_softcapping"),
        (config_of("gemma3_text", attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (config_of("gemma3_text", use_bidirectional_attention=True), "bidirectional"),
        (config_of("gemma3_text", hidden_activation="relu"), "'relu'"),
        (config_of("gemma3_text", rope_scaling={"rope_type": "dynamic"}), "'dynamic'"),
        ({"model_type": "llava", "text_config": config_of("granite")}, "'granite' inside"),
        ({"model_type": "paligemma", "text_config": config_of("llama")}, "'paligemma'"),
        ({"model_type": "gemma3"}, "no text_config"),
        (
            {"model_type": "llava", "text_config": {"quantization_config": {"bits": 4}}},
            "already quantised",
        ),
    ],
)
def test_a_variant_that_the_decoder_lacks_is_named(config, reason):
    assert reason in why_not_native(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (config_of("granite", residual_multiplier=0), "residual_multiplier is 0"),
        (config_of("smollm3", no_rope_layers=[1]), "no_rope_layers has 1 entries for 3"),
        (config_of("phi3", partial_rotary_factor=0.3), "cannot turn 7 of a head's 24"),
        (config_of("phi3", rope_scaling=LONGROPE | {"long_factor": [1]}), "long_factor is not"),
        (config_of("phi3", rope_scaling={"type": "longrope"}), "has no 'long_factor'"),
        ({"model_type": "gpt2"}, "no native family: its model_type is 'gpt2'"),
    ],
)
def test_a_bad_field_is_named(config, message):
    with pytest.raises(StartupError, match=message):
        read_architecture(config)
