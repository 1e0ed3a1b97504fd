"""Multimodal and quantised checkpoints, and models that padding can mislead, on tiny weights."""

import json
from itertools import pairwise

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import make_checkpoint
from tests.worker.model.driver import load, make_batch, random_tokens
from tokenmill.errors import StartupError

TEXT = {
    "vocab_size": 301,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 256,
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2}
SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 40}
SHARED_KV |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
SHARED_KV |= {"vocab_size_per_layer_input": 301, "hidden_size_per_layer_input": 8}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 40}
DEVSTRAL = TEXT | {"model_type": "ministral3", "max_position_embeddings": 320}
DEVSTRAL |= {"rope_parameters": YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1}}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
# The second layer has no RoPE, and scales its queries from position 39.
LLAMA_4 = TEXT | {"intermediate_size_mlp": 96, "num_local_experts": 2, "no_rope_layers": [1, 0]}
LLAMA_4 |= {"attention_chunk_size": 40, "floor_scale": 40}
ADAPTER = dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32)
MULTIMODAL = {
    "mistral3": {"text_config": DEVSTRAL, "vision_config": VISION, "tie_word_embeddings": False},
    "qwen3_vl": {
        "text_config": TEXT | MROPE,
        "vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64},
    },
    "gemma4": {"text_config": TEXT | SHARED_KV | {"global_head_dim": 32}, "vision_config": VISION},
    "llama4": {"text_config": LLAMA_4, "vision_config": VISION | ADAPTER},
    "mllama": {
        "text_config": TEXT | {"num_hidden_layers": 3, "cross_attention_layers": [1]},
        "vision_config": VISION | {"num_global_layers": 1, "intermediate_layers_indices": [0]},
    },
}
# Each step's cuts of four sequences, which pass the windows, chunks and scales at different times.
CUTS = [(0, 0, 0, 0), (100, 10, 36, 3), (120, 22, 39, 30), (121, 23, 40, 31), (122, 30, 75, 50)]


def save(folder, family, auto=transformers.AutoModelForMultimodalLM, **options):
    make_checkpoint(folder)  # for its tokenizer
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(options)))
    network = auto.from_config(config).eval()
    network.save_pretrained(folder)
    return network


def rewrite(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def assert_matches(model, network):
    texts = [random_tokens(length, seed=length) for length in CUTS[-1]]
    with torch.no_grad():
        plain = [network(input_ids=torch.tensor([text])).logits[0] for text in texts]
    for starts, ends in pairwise(CUTS):
        spans = list(enumerate(zip(starts, ends, strict=True)))
        runs = [(texts[i][start:end], start, range(8 * i, 8 * i + 8)) for i, (start, end) in spans]
        wanted = torch.cat([plain[i][start:end] for i, (start, end) in spans])
        torch.testing.assert_close(model.forward(make_batch(runs)), wanted, atol=1e-3, rtol=0)


def to_fp8(tensors, block):
    """Each projection gets a scale for each block, or else one for the whole."""
    stored, plain = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if not name.endswith("_proj.weight") or "vision" in name:
            continue
        rows, columns = block or weight.shape
        grid = -(-weight.shape[0] // rows), -(-weight.shape[1] // columns)
        scales = (torch.rand(grid) + 0.5) / 100
        spread = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales if block else scales.reshape(())
        stored[name.replace("weight", "activation_scale")] = torch.tensor(1.0)
        plain[name] = stored[name].float() * spread
    return stored, plain


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_checkpoints_text_model_runs_without_its_tower(tmp_path, family):
    network = save(tmp_path, family, **MULTIMODAL[family])
    model = load(tmp_path)
    assert_matches(model, network)

    def tower_size(whole):
        weights = whole.named_parameters()
        is_tower = ("vision_tower.", "vision_model.", "visual.")
        return sum(each.numel() for name, each in weights if any(map(name.count, is_tower)))

    assert tower_size(model._network) == 0 < tower_size(network)


def test_gemma_3n_runs_although_its_tower_cannot_be_built(tmp_path):
    text = TEXT | SHARED_KV | {"activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 8}
    network = save(tmp_path, "gemma3n_text", transformers.AutoModelForCausalLM, **text)
    tensors = load_file(tmp_path / "model.safetensors")
    nested = {
        "model.language_model." + name.removeprefix("model."): each
        for name, each in tensors.items()
    }
    rewrite(tmp_path, nested)
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "gemma3n", "text_config": text})
    )
    assert_matches(load(tmp_path), network)


@pytest.mark.parametrize(
    ("family", "options", "block"),
    [
        ("mistral3", MULTIMODAL["mistral3"], None),
        ("qwen3", TEXT, [64, 48]),  # which divide few matrices evenly
        ("qwen3_moe", TEXT | {"num_experts": 8, "moe_intermediate_size": 32}, [16, 16]),
    ],
)
def test_fp8_weights_are_expanded(tmp_path, family, options, block):
    is_multimodal = family in MULTIMODAL
    auto = getattr(transformers, "AutoModelFor" + ("MultimodalLM" if is_multimodal else "CausalLM"))
    save(tmp_path, family, auto, **options)
    stored, plain = to_fp8(load_file(tmp_path / "model.safetensors"), block)
    rewrite(tmp_path, plain)
    network = auto.from_pretrained(tmp_path, disable_mmap=True)
    quantization = {"quant_method": "fp8", "weight_block_size": block}
    rewrite(tmp_path, stored, quantization_config=quantization)
    assert_matches(load(tmp_path), network)

    stored.pop(next(name for name in stored if name.endswith("_scale_inv")))
    rewrite(tmp_path, stored)
    with pytest.raises(StartupError, match=r"FP8 tensor .* has no .*--engine"):
        load(tmp_path)


def test_mxfp4_experts_are_expanded(tmp_path):
    options = TEXT | {"num_local_experts": 4, "sliding_window": 40}
    network = save(tmp_path, "gpt_oss", transformers.AutoModelForCausalLM, **options)
    tensors = load_file(tmp_path / "model.safetensors")
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name, weight in network.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
            exponents = torch.randint(120, 123, codes.shape[:-1], dtype=torch.uint8)
            tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            tensors[f"{name}_scales"] = exponents
            values = torch.cat([magnitudes, -magnitudes])[codes.long()]
            weight.data = (
                (values * (exponents[..., None] - 127.0).exp2()).flatten(2).mT.contiguous()
            )
    rewrite(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"})
    assert_matches(load(tmp_path), network)


def test_unequal_prompts_share_few_passes(tmp_path):
    save(tmp_path, "olmo2", transformers.AutoModelForCausalLM, **TEXT)
    model, passes = load(tmp_path), []
    model._network.register_forward_pre_hook(lambda *_: passes.append(1))
    model.forward(make_batch([(random_tokens(n), 0, [2 * n, 2 * n + 1]) for n in range(1, 23)]))
    assert len(passes) <= 4


def test_a_model_that_takes_positions_from_the_cache_is_served_unpadded(tmp_path, caplog):
    sizes = {"vocab_size": 301, "d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 2}
    network = save(tmp_path, "trocr", transformers.AutoModelForCausalLM, init_std=0.2, **sizes)
    assert_matches(load(tmp_path), network)
    assert "sequences of unequal length will not share a pass" in caplog.text
