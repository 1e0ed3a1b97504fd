import pytest

from tests.support.configs import HYBRID_QWEN, SPARSE_GEMMA, with_config
from tokenmill.catalog import open_model
from tokenmill.errors import StartupError
from tokenmill_worker.loading import refusals

HOME = {"model_type": "home", "vocab_size": 301, "n_positions": 64}
OWN_CODE = HOME | {"auto_map": {"AutoModelForCausalLM": "home.Model"}}


def check(folder, config, trust_remote_code=False):
    card = open_model(str(with_config(folder, config)))
    refusals.check_runnable(card, trust_remote_code=trust_remote_code)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (HYBRID_QWEN, "recurrent layers"),
        ({"model_type": "qwen3_next"}, "recurrent layers"),
        ({"model_type": "lfm2_vl", "text_config": {"vocab_size": 301}}, "recurrent layers"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]}, "recurrent"),
        ({"model_type": "deepseek_v32"}, "sparse attention"),
        ({"model_type": "modernbert"}, "is an encoder,"),
        ({"model_type": "whisper"}, "encoder-decoder"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "both ways"),
        ({"model_type": "qwen3", "architectures": ["Qwen3ForSequenceClassification"]}, "scores"),
        ({"model_type": "clip", "text_config": {"vocab_size": 301}}, "continues a text"),
        ({"model_type": "qwen3", "quantization_config": {"quant_method": "awq"}}, "with awq"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "an unnamed method"),
        (
            {
                "model_type": "llava",
                "text_config": {"quantization_config": {"quant_method": "hqq"}},
            },
            "with hqq",
        ),
        (HOME, "does not know its model_type, 'home'"),
        (OWN_CODE, "--trust-remote-code"),
    ],
)
def test_a_config_that_cannot_run_is_refused_with_the_reason(tmp_path, config, cause):
    with pytest.raises(StartupError, match=f"{cause}.*--engine"):
        check(tmp_path, config)


@pytest.mark.parametrize(
    "config",
    [
        SPARSE_GEMMA,
        {"model_type": "granitemoehybrid", "layer_types": ["attention"]},
        {"model_type": "gemma4", "text_config": {"use_bidirectional_attention": "vision"}},
        {"model_type": "bert", "is_decoder": True},
        {"model_type": "bart", "is_encoder_decoder": False},
        {"model_type": "qwen3", "quantization_config": None},
    ],
)
def test_what_only_resembles_a_refused_model_passes(tmp_path, config):
    check(tmp_path, config)


def test_an_unknown_type_passes_if_trusted_code_or_another_release_may_know_it(
    tmp_path, monkeypatch
):
    check(tmp_path, OWN_CODE, trust_remote_code=True)
    for hybrid in ({"layer_types": ["mamba"]}, {"model_type": "nemotron_h"}):
        with pytest.raises(StartupError, match="recurrent"):
            check(tmp_path, OWN_CODE | hybrid, trust_remote_code=True)
    monkeypatch.setattr(refusals, "version", lambda _: "99.0")
    check(tmp_path, HOME)
