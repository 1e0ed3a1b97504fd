from tokenmill_worker.model.architecture import read_architecture

TINY = {
    "model_type": "qwen3",
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 64,
}


def architecture_of(heads=3, kv_heads=1, head_dim=64, **overrides):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return read_architecture(TINY | sizes | overrides)
