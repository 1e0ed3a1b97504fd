"""Builds a decoder from a checkpoint's tensors, packing each as soon as it is read."""

from typing import Any, Generic

import numpy as np
import torch

from tokenmill_worker.kernels.interface import Kernels, Matrix, Projection, Vector
from tokenmill_worker.model.architecture import Architecture
from tokenmill_worker.model.checkpoint import Checkpoint
from tokenmill_worker.model.decoder import Decoder, Layer


class WeightReader(Generic[Matrix, Vector]):
    def __init__(
        self,
        checkpoint: Checkpoint,
        architecture: Architecture,
        kernels: Kernels[Matrix, Vector, Any, Any],
    ) -> None:
        self._checkpoint = checkpoint
        self._architecture = architecture
        self._kernels = kernels
        # A checkpoint of the bare model, as embedding models are, has no prefix.
        self._root = "" if "embed_tokens.weight" in checkpoint else "model."

    def read_decoder(self) -> Decoder[Matrix, Vector]:
        architecture = self._architecture
        shape = architecture.vocab_size, architecture.hidden_size
        layers = [self._layer(index, window) for index, window in enumerate(architecture.windows)]
        table = f"{self._root}embed_tokens"
        if architecture.tied_embeddings and f"{table}.weight" not in self._checkpoint:
            table = "lm_head"
        embedding = self._matrix(table, *shape)
        head = embedding if architecture.tied_embeddings else self._matrix("lm_head", *shape)
        final_norm = self._norm(f"{self._root}norm", architecture.hidden_size)
        return Decoder(embedding, layers, final_norm, head)

    def _layer(self, index: int, window: int | None) -> Layer[Matrix, Vector]:
        architecture, name = self._architecture, f"{self._root}layers.{index}"
        hidden, inner = architecture.hidden_size, architecture.intermediate_size
        attended = architecture.geometry.num_heads * architecture.geometry.head_dim
        mlp_bias, output_bias = architecture.mlp_bias, architecture.output_bias
        return Layer(
            attention_norm=self._norm(f"{name}.input_layernorm", hidden),
            qkv=self._qkv(f"{name}.self_attn"),
            qk_norms=self._qk_norms(f"{name}.self_attn") if architecture.qk_norm else None,
            window=window,
            output=self._matrix(f"{name}.self_attn.o_proj", hidden, attended, output_bias),
            mlp_norm=self._norm(f"{name}.post_attention_layernorm", hidden),
            gate_up=self._kernels.pack_gated(
                self._projection(f"{name}.mlp.gate_proj", inner, hidden, mlp_bias),
                self._projection(f"{name}.mlp.up_proj", inner, hidden, mlp_bias),
            ),
            down=self._matrix(f"{name}.mlp.down_proj", hidden, inner, mlp_bias),
        )

    def _qkv(self, name: str) -> Matrix:
        architecture, geometry = self._architecture, self._architecture.geometry
        hidden, biased = architecture.hidden_size, architecture.qkv_bias
        heads = {"q": geometry.num_heads, "k": geometry.num_kv_heads, "v": geometry.num_kv_heads}
        parts = [
            self._projection(f"{name}.{part}_proj", count * geometry.head_dim, hidden, biased)
            for part, count in heads.items()
        ]
        weight = _concatenate([part.weight for part in parts])
        bias = torch.cat([part.bias for part in parts if part.bias is not None]) if biased else None
        return self._kernels.pack_matrix(Projection(weight, bias))

    def _qk_norms(self, name: str) -> tuple[Vector, Vector]:
        size = self._architecture.geometry.head_dim
        return self._norm(f"{name}.q_norm", size), self._norm(f"{name}.k_norm", size)

    def _norm(self, name: str, size: int) -> Vector:
        return self._kernels.pack_vector(self._checkpoint.read(f"{name}.weight", size))

    def _matrix(self, name: str, outputs: int, inputs: int, biased: bool = False) -> Matrix:
        return self._kernels.pack_matrix(self._projection(name, outputs, inputs, biased))

    def _projection(self, name: str, outputs: int, inputs: int, biased: bool) -> Projection:
        weight = self._checkpoint.read(f"{name}.weight", outputs, inputs)
        bias = self._checkpoint.read(f"{name}.bias", outputs) if biased else None
        return Projection(weight, bias)


def _concatenate(weights: list[torch.Tensor]) -> torch.Tensor:
    """In numpy where it can be: torch's threads are slow to meet on a busy machine."""
    if len({weight.dtype for weight in weights}) > 1:
        return torch.cat(weights)
    content = np.concatenate([weight.view(torch.uint8).numpy() for weight in weights])
    return torch.from_numpy(content).view(weights[0].dtype)
