"""Random weights and made-up batches, for checking and measuring without a checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tokenmill_worker.kernels.batch import Batch, Indices
from tokenmill_worker.kernels.interface import Kernels, Matrix, Projection, Vector
from tokenmill_worker.model.architecture import Architecture
from tokenmill_worker.model.decoder import Decoder, Layer

LLAMA_8B: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
}
QWEN_600M: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000.0,
    "tie_word_embeddings": True,
}


def random_decoder(
    architecture: Architecture, kernels: Kernels[Matrix, Vector, Any, Any], device: torch.device
) -> Decoder[Matrix, Vector]:
    """Made on `device`, with no biases. Every kernel set gets the same weights."""
    generator = torch.Generator(device).manual_seed(0)
    geometry, hidden = architecture.geometry, architecture.hidden_size
    inner, head_dim = architecture.intermediate_size, geometry.head_dim

    def noise(mean: float, spread: float, *shape: int) -> torch.Tensor:
        empty = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return empty.normal_(mean, spread, generator=generator)

    def projection(outputs: int, inputs: int, gain: float = 1.0) -> Projection:
        return Projection(noise(0, gain * inputs**-0.5, outputs, inputs))

    def matrix(outputs: int, inputs: int, gain: float = 1.0) -> Matrix:
        return kernels.pack_matrix(projection(outputs, inputs, gain))

    def norm(size: int) -> Vector:
        return kernels.pack_vector(noise(1, 0.2, size))

    has_update_norms = architecture.tensors.update_norms is not None
    layers = [
        Layer(
            attention_norm=norm(hidden),
            qkv=matrix((geometry.num_heads + 2 * geometry.num_kv_heads) * head_dim, hidden),
            qk_norms=(norm(head_dim), norm(head_dim)) if architecture.qk_norm else None,
            window=window,
            output=matrix(hidden, geometry.num_heads * head_dim),
            mlp_norm=norm(hidden),
            gate_up=kernels.pack_gated(projection(inner, hidden), projection(inner, hidden)),
            down=matrix(hidden, inner),
            rope=architecture.rope_of(index),
            update_norms=(norm(hidden), norm(hidden)) if has_update_norms else None,
        )
        for index, window in enumerate(architecture.windows)
    ]
    # A magnified embedding would drown what the layers add, and any fault of theirs with it.
    embedding = matrix(architecture.vocab_size, hidden, 1 / architecture.embedding_scale)
    head = embedding if architecture.tied_embeddings else matrix(architecture.vocab_size, hidden)
    return Decoder(embedding, layers, norm(hidden), head, architecture.embedding_scale)


def made_up_batch(runs: Sequence[range], tables: Indices, vocab_size: int) -> Batch:
    """Sequence `s` reads random tokens at the positions `runs[s]`. Every logit is wanted."""
    positions = np.concatenate([np.array(run, np.int32) for run in runs])
    generator = np.random.default_rng(int(positions.sum()))
    return Batch(
        token_ids=generator.integers(0, vocab_size, len(positions), np.int32),
        positions=positions,
        query_starts=np.cumsum([0, *map(len, runs)], dtype=np.int32),
        block_tables=np.ascontiguousarray(tables[: len(runs)]),
        logit_rows=np.arange(len(positions), dtype=np.int32),
    )


def wanting_last_logits(batch: Batch) -> Batch:
    return replace(batch, logit_rows=batch.query_starts[1:] - 1)
