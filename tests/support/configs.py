"""Small configs in the shapes that current models are published in."""

import json

from tests.support.checkpoints import make_checkpoint

# Like Gemma 3 4B's, it leaves the vocabulary and the context to transformers' defaults.
SPARSE_GEMMA = {
    "model_type": "gemma3",
    "eos_token_id": [1, 106],
    "text_config": {"model_type": "gemma3_text", "hidden_size": 64, "num_hidden_layers": 2},
}
HYBRID_QWEN = {
    "model_type": "qwen3_5",
    "text_config": {
        "model_type": "qwen3_5_text",
        "vocab_size": 301,
        "max_position_embeddings": 4000,
        "layer_types": ["linear_attention", "full_attention"],
    },
}


def with_config(folder, config):
    """A checkpoint with just this config. Its weights do not match it."""
    make_checkpoint(folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
