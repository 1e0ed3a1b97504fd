"""Both kernel sets against transformers in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import LONGROPE, SHORT_CONTEXT, make_checkpoint
from tests.worker.model.driver import (
    generate_greedily,
    load,
    logits_alone,
    make_batch,
    random_tokens,
)
from tokenmill.catalog import open_model
from tokenmill_worker.loading.loader import NativeModel

KERNEL_SETS = ["auto", "torch"]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
TUNED_YARN = YARN | {"beta_fast": 8, "mscale": 1.2, "mscale_all_dim": 0.7, "truncate": False}
VARIANTS = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "float16": ("qwen2", {"dtype": torch.float16}),
    "float32": ("qwen3", {"dtype": torch.float32}),
    "sharded": ("mistral", {"shards": 3, "sliding_window": None}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "no grouping": ("llama", {"num_key_value_heads": 6}),
    "a group wider than a tile": ("qwen3", {"num_attention_heads": 14, "num_key_value_heads": 1}),
    "layer types": (
        "qwen3",
        {
            "use_sliding_window": True,
            "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "window switched off": ("qwen2", {"use_sliding_window": False}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {"rope_scaling": LLAMA3, "rope_theta": 500.0}),
    "yarn": ("qwen3", {"rope_scaling": YARN}),
    "rope_parameters": ("mistral", {"rope_parameters": TUNED_YARN | {"rope_theta": 900.0}}),
    "an original context beside the scaling": (
        "qwen3",
        {"rope_scaling": YARN, "original_max_position_embeddings": 32},
    ),
    "granite": ("granite", {}),
    "granite 4": ("granitemoehybrid", {}),
    "granite 4 without rope": ("granitemoehybrid", {"position_embedding_type": "nope"}),
    "smollm3": ("smollm3", {}),
    "smollm3 with windows": (
        "smollm3",
        {"no_rope_layers": [0, 1, 0], "use_sliding_window": True, "sliding_window": 9},
    ),
    "gemma 3": ("gemma3_text", {}),
    "gemma 3 as transformers 5 writes it": (
        "gemma3_text",
        {
            "attention_bias": True,
            "layer_types": ["full_attention", "sliding_attention", "full_attention"],
            "rope_scaling": None,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 700.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 90.0},
            },
        },
    ),
    "phi 3": ("phi3", {"rope_scaling": None, "partial_rotary_factor": 1.0, "sliding_window": 9}),
    "phi 4 past its original context": ("phi3", {}),
    "longrope by its first name": (
        "phi3",
        {"rope_scaling": LONGROPE | {"type": "su", "attention_factor": 1.4}},
    ),
}


@torch.no_grad()
def check_against_transformers(folder, prompt, new_tokens):
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for kernels in KERNEL_SETS:
        model = load(folder, kernels=kernels)
        assert isinstance(model, NativeModel)
        tokens, logprobs = generate_greedily(model, prompt, new_tokens)
        ids = torch.tensor([prompt + tokens[:-1]])
        expected = reference(ids, use_cache=False).logits[0].log_softmax(-1)
        assert tokens == expected[-new_tokens:].argmax(-1).tolist(), kernels
        assert (logprobs - expected[-new_tokens:]).abs().max() < 1e-3, kernels
        chunked = logits_alone(model, prompt, chunk=50).log_softmax(-1)
        assert (chunked - expected[: len(prompt)]).abs().max() < 1e-3, kernels


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_tiny_checkpoint_matches_transformers(tmp_path, variant):
    family, options = VARIANTS[variant]
    check_against_transformers(make_checkpoint(tmp_path, family, **options), random_tokens(93), 6)


@pytest.mark.parametrize("kernels", KERNEL_SETS)
@torch.no_grad()
def test_longrope_matches_on_both_sides_of_the_original_context_in_one_batch(tmp_path, kernels):
    model = load(make_checkpoint(tmp_path, "phi3"), kernels=kernels)
    assert model.short_context == SHORT_CONTEXT
    long = random_tokens(SHORT_CONTEXT + 1)
    runs = [(long[:-1], 0, [0, 1, 2]), (long, 0, [3, 4, 5])]
    logits = model.forward(make_batch(runs, is_short=[True, False]))
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    expected = [reference(torch.tensor([tokens])).logits[0] for tokens, _, _ in runs]
    assert (expected[0] - expected[1][:-1]).abs().max() > 0.5
    torch.testing.assert_close(logits, torch.cat(expected), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_the_real_granite_matches_transformers():
    card = open_model("ibm-granite/granite-4.0-350m", weights=True)
    text = (
        "<|start_of_role|>user<|end_of_role|>A miller has three sacks of grain, and each sack "
        "gives twelve loaves. He sells a third of the loaves at the market, and gives two to his "
        "neighbour. Explain how many he keeps.<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>"
    )
    prompt = card.tokenizer.encode(text, add_special_tokens=False)
    check_against_transformers(card.folder, prompt, 6)


def test_the_real_model_matches_transformers(card):
    text = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
        "A miller has three sacks of grain, and each sack gives twelve loaves. He sells a third of "
        "the loaves at the market. Explain how many he keeps.<|im_end|>\n<|im_start|>assistant\n"
    )
    check_against_transformers(
        card.folder, card.tokenizer.encode(text, add_special_tokens=False), 12
    )
