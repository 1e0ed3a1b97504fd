"""Tiny random checkpoints of each native family, which `open_model` and transformers can open."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

EOS = "<|end|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)

# No size is a multiple of a vector, so every kernel meets its ragged edge.
BASE_CONFIG = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 256,
}
# With an epsilon so large that a mistake in folding them into it shows.
MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.19,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
    "rms_norm_eps": 0.02,
}
SHORT_CONTEXT = 40
LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + pair / 8 for pair in range(9)],
    "long_factor": [1.5**pair for pair in range(9)],
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 37, "head_dim": 40},
    "qwen2": {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1},
    "qwen3": {"head_dim": 64, "num_attention_heads": 10, "rope_theta": 1e6},
    "granite": MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": MULTIPLIERS
    | {
        "layer_types": ["attention", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 91,
        "position_embedding_type": "rope",
        "mamba_n_heads": 4,
        "tie_word_embeddings": True,
    },
    "smollm3": {"no_rope_layer_interval": 2, "num_hidden_layers": 3, "pad_token_id": None},
    "gemma3_text": {
        "head_dim": 40,
        "query_pre_attn_scalar": 17,
        "num_hidden_layers": 3,
        "sliding_window": 21,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": True,
    },
    "phi3": {
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": SHORT_CONTEXT,
        "rope_scaling": LONGROPE,
        "sliding_window": 70,
        "pad_token_id": None,
    },
}


def make_checkpoint(folder, family="llama", *, dtype=torch.bfloat16, shards=1, seed=0, **overrides):
    """Writes a model whose tokens are bytes, and returns `folder`. `overrides` edit its config."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": family} | BASE_CONFIG | FAMILIES[family] | overrides
    (folder / "config.json").write_text(json.dumps(config))
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: _random(name, shape, generator).to(dtype) for name, shape in _shapes(config)}
    if family == "gemma3_text":  # it adds 1 to a norm's weight
        tensors |= {name: tensor - 1 for name, tensor in tensors.items() if "norm" in name}
    _write_tensors(folder, tensors, shards)
    _write_tokenizer(folder)
    return folder


def _shapes(config):
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries = config["num_attention_heads"] * head_dim
    keys = config["num_key_value_heads"] * head_dim
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or family == "qwen2"
    projections = {
        "self_attn.q_proj": (queries, hidden, qkv_bias),
        "self_attn.k_proj": (keys, hidden, qkv_bias),
        "self_attn.v_proj": (keys, hidden, qkv_bias),
        "self_attn.o_proj": (hidden, queries, attention_bias),
        "mlp.gate_proj": (inner, hidden, mlp_bias),
        "mlp.up_proj": (inner, hidden, mlp_bias),
        "mlp.down_proj": (hidden, inner, mlp_bias),
    }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if family in ("qwen3", "gemma3_text"):
        norms |= {"self_attn.q_norm": head_dim, "self_attn.k_norm": head_dim}
    if family == "gemma3_text":
        norms |= {"pre_feedforward_layernorm": hidden, "post_feedforward_layernorm": hidden}
    if family == "phi3":
        projections = {
            "self_attn.qkv_proj": (queries + 2 * keys, hidden, False),
            "self_attn.o_proj": (hidden, queries, False),
            "mlp.gate_up_proj": (2 * inner, hidden, False),
            "mlp.down_proj": (hidden, inner, False),
        }
    if family == "granitemoehybrid":
        inner = config["shared_intermediate_size"]
        projections = {name: sizes for name, sizes in projections.items() if "attn" in name}
        projections["shared_mlp.input_linear"] = (2 * inner, hidden, False)
        projections["shared_mlp.output_linear"] = (hidden, inner, False)

    yield "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs, biased) in projections.items():
            yield f"model.layers.{layer}.{name}.weight", (outputs, inputs)
            if biased:
                yield f"model.layers.{layer}.{name}.bias", (outputs,)
        for name, size in norms.items():
            yield f"model.layers.{layer}.{name}.weight", (size,)
    yield "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (config["vocab_size"], hidden)


def _random(name, shape, generator):
    """Large enough that attention is sharp, and that a norm or bias left out would show."""
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 2:
        return noise * 1.5 / shape[1] ** 0.5
    return noise * 0.3 + ("norm" in name)


def _write_tensors(folder, tensors, shards):
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    homes = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        held = {name: tensor for name, tensor in tensors.items() if homes[name] == file}
        save_file(held, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": EOS, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
