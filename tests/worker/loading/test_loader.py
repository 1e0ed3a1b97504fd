import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import BASE_CONFIG, make_checkpoint
from tests.worker.model.driver import load, logits_alone
from tokenmill.catalog import open_model
from tokenmill.errors import StartupError
from tokenmill_worker.loading import loader, through_transformers
from tokenmill_worker.loading.capacity import cpu_cache_tokens
from tokenmill_worker.loading.loader import load_model
from tokenmill_worker.model.architecture import why_not_native


def edit_config(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "no tensor 'model.layers.2.input_layernorm.weight'"),
        ({"tie_word_embeddings": False}, "no tensor 'lm_head.weight'"),
        ({"intermediate_size": 64}, r"gate_proj.weight' has shape \[107, 72\].*\[64, 72\]"),
        ({"num_key_value_heads": 4}, "6 attention heads cannot share 4"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "config.json has no 'factor'"),
    ],
)
def test_a_config_that_cannot_run_is_refused_with_the_reason(tmp_path, changes, message):
    edit_config(make_checkpoint(tmp_path), changes)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


def test_integer_weights_are_refused(tmp_path):
    with pytest.raises(StartupError, match=r"is torch\.int8"):
        load(make_checkpoint(tmp_path, dtype=torch.int8))


def test_a_cut_or_missing_file_is_named(tmp_path):
    shard = make_checkpoint(tmp_path, shards=2) / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(StartupError, match=shard.name):
        load(tmp_path)
    shard.unlink()
    with pytest.raises(StartupError, match=shard.name):
        load(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(StartupError, match=r"neither model\.safetensors"):
        load(tmp_path)


def test_a_cache_that_cannot_fit_is_refused(tmp_path):
    with pytest.raises(StartupError, match="do not fit"):
        load(make_checkpoint(tmp_path), kv_cache_tokens=2**50)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_without_a_device_is_refused(tmp_path):
    with pytest.raises(StartupError, match="no CUDA device"):
        load(make_checkpoint(tmp_path), device="cuda")


@pytest.mark.parametrize(
    ("family", "capability", "way"),
    [("gemma3_text", 7, "overflow float16"), ("gemma3_text", 8, "native"), ("llama", 7, "native")],
)
def test_a_card_without_bfloat16_leaves_large_activations_to_transformers(
    tmp_path, monkeypatch, family, capability, way
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    monkeypatch.setattr(through_transformers, "load_delegated", lambda _, reason, **__: reason)
    monkeypatch.setattr(loader, "_load_on_gpu", lambda *_: "native")
    assert way in load(make_checkpoint(tmp_path, family), device="cuda")


def test_a_checkpoint_without_the_model_prefix_loads(tmp_path):
    expected = logits_alone(load(make_checkpoint(tmp_path)), [1, 2, 3])
    edit_tensors(tmp_path, lambda held: {k.removeprefix("model."): v for k, v in held.items()})
    assert torch.equal(logits_alone(load(tmp_path), [1, 2, 3]), expected)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"quantization_config": {"quant_method": "fp8"}}, "already quantised"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "part of each head"),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
    ],
)
def test_what_the_decoder_lacks_is_named(changes, reason):
    assert reason in why_not_native({"model_type": "llama"} | BASE_CONFIG | changes)


def test_int8_is_refused_where_it_would_be_ignored(tmp_path):
    with pytest.raises(StartupError, match=r"--quantize int8 .* 'gelu'"):
        load(make_checkpoint(tmp_path, hidden_act="gelu"), quantize="int8")


def test_the_cache_holds_what_was_asked_for_or_a_context_and_a_batch(tmp_path):
    card = open_model(str(make_checkpoint(tmp_path, max_position_embeddings=50_000)))
    asked = load_model(card, kv_cache_tokens=100)
    assert 100 <= asked.num_blocks * asked.block_size < 100 + asked.block_size
    default = load_model(card)
    assert default.num_blocks * default.block_size >= 50_000
    assert cpu_cache_tokens(bytes_per_token=1000, context_length=2048, max_batch=32) >= 32 * 512
    assert cpu_cache_tokens(bytes_per_token=2**18, context_length=2**17, max_batch=32) <= 2**14


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_the_checkpoint_does_not_stay_mapped(tmp_path, kernels):
    model = load(make_checkpoint(tmp_path, "qwen2", dtype=torch.float32), kernels=kernels)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert logits_alone(model, [1]).isfinite().all()
