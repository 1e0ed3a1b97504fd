"""Builds a decoder from a checkpoint's tensors, packing each as soon as it is read."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic

import numpy as np
import torch

from tokenmill_worker.kernels.interface import Kernels, Matrix, Projection, Vector
from tokenmill_worker.model.architecture import Architecture
from tokenmill_worker.model.checkpoint import Checkpoint
from tokenmill_worker.model.decoder import Decoder, Layer

# Where a checkpoint may keep its text model. The bare model, as embedding models are, has no
# prefix, and transformers has named that of a multimodal checkpoint in several ways.
_ROOTS = (
    "model.",
    "",
    "language_model.model.",
    "model.language_model.",
    "language_model.",
    "model.text_model.",
)
_HEADS = ("lm_head", "language_model.lm_head")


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
        first = "layers.0.input_layernorm.weight"
        self._root = next((root for root in _ROOTS if root + first in checkpoint), _ROOTS[0])

    def read_decoder(self, map_: Callable[..., Iterator[Any]] = map) -> Decoder[Matrix, Vector]:
        """With an executor's `map`, its threads pack the parts, starting with the largest."""
        architecture = self._architecture
        shape = architecture.vocab_size, architecture.hidden_size
        names = dict.fromkeys(self._table_and_head(*shape))  # one name, if the two are tied
        matrices = map_(lambda name: self._matrix(name, *shape), names)
        layers = list(map_(self._layer, range(len(architecture.windows)), architecture.windows))
        embedding = next(matrices)
        head = next(matrices, embedding)
        # The head has no bias, so scaling its inputs scales the logits.
        final_norm = self._norm(f"{self._root}norm", shape[1], architecture.logit_scale)
        return Decoder(embedding, layers, final_norm, head, architecture.embedding_scale)

    def _table_and_head(self, *shape: int) -> tuple[str, str]:
        """As in transformers, tied tensors are kept apart if the checkpoint has two that differ."""
        table = f"{self._root}embed_tokens"
        head = next((name for name in _HEADS if f"{name}.weight" in self._checkpoint), None)
        if not self._architecture.tied_embeddings:
            return table, head or _HEADS[0]
        if head is None:
            return table, table
        if f"{table}.weight" not in self._checkpoint:
            return head, head
        tensors = (self._checkpoint.read(f"{name}.weight", *shape) for name in (table, head))
        return table, table if torch.equal(*tensors) else head

    def _layer(self, index: int, window: int | None) -> Layer[Matrix, Vector]:
        architecture, name = self._architecture, f"{self._root}layers.{index}"
        hidden, inner = architecture.hidden_size, architecture.intermediate_size
        tensors, head_dim = architecture.tensors, architecture.geometry.head_dim
        attended = architecture.geometry.num_heads * head_dim
        mlp_bias, output_bias = architecture.mlp_bias, architecture.output_bias
        qk_norms = ("self_attn.q_norm", "self_attn.k_norm") if architecture.qk_norm else None
        return Layer(
            attention_norm=self._norm(f"{name}.input_layernorm", hidden),
            qkv=self._qkv(name),
            qk_norms=self._two_norms(name, qk_norms, head_dim),
            window=window,
            output=self._matrix(f"{name}.self_attn.o_proj", hidden, attended, output_bias),
            mlp_norm=self._norm(f"{name}.{tensors.mlp_norm}", hidden),
            gate_up=self._kernels.pack_gated(
                *self._parts(name, tensors.gate_up, [inner, inner], mlp_bias)
            ),
            down=self._matrix(f"{name}.{tensors.down}", hidden, inner, mlp_bias),
            rope=architecture.rope_of(index),
            update_norms=self._two_norms(name, tensors.update_norms, hidden),
        )

    def _qkv(self, layer: str) -> Matrix:
        architecture, geometry = self._architecture, self._architecture.geometry
        heads = geometry.num_heads, geometry.num_kv_heads, geometry.num_kv_heads
        sizes, biased = [count * geometry.head_dim for count in heads], architecture.qkv_bias
        parts = self._parts(layer, architecture.tensors.qkv, sizes, biased)
        if rotary_dim := architecture.rotary_dim:
            parts[:2] = (_pair_up(part, geometry.head_dim, rotary_dim) for part in parts[:2])
        weight = _concatenate([part.weight for part in parts])
        bias = torch.cat([part.bias for part in parts if part.bias is not None]) if biased else None
        return self._kernels.pack_matrix(Projection(weight, bias))

    def _parts(
        self, layer: str, names: Sequence[str], sizes: list[int], biased: bool
    ) -> list[Projection]:
        """Projections of the hidden state, from a tensor each or from one that holds them all."""
        hidden = self._architecture.hidden_size
        if len(names) > 1:
            named = zip(names, sizes, strict=True)
            return [self._projection(f"{layer}.{name}", n, hidden, biased) for name, n in named]
        fused = self._projection(f"{layer}.{names[0]}", sum(sizes), hidden, biased)
        biases = [None] * len(sizes) if fused.bias is None else fused.bias.split_with_sizes(sizes)
        return list(map(Projection, fused.weight.split_with_sizes(sizes), biases))

    def _two_norms(
        self, layer: str, names: tuple[str, str] | None, size: int
    ) -> tuple[Vector, Vector] | None:
        if names is None:
            return None
        return self._norm(f"{layer}.{names[0]}", size), self._norm(f"{layer}.{names[1]}", size)

    def _norm(self, name: str, size: int, scale: float = 1.0) -> Vector:
        weight = self._checkpoint.read(f"{name}.weight", size).float()
        return self._kernels.pack_vector((weight + self._architecture.norm_offset) * scale)

    def _matrix(self, name: str, outputs: int, inputs: int, biased: bool = False) -> Matrix:
        return self._kernels.pack_matrix(self._projection(name, outputs, inputs, biased))

    def _projection(self, name: str, outputs: int, inputs: int, biased: bool) -> Projection:
        weight = self._checkpoint.read(f"{name}.weight", outputs, inputs)
        bias = self._checkpoint.read(f"{name}.bias", outputs) if biased else None
        return Projection(weight, bias)


def _pair_up(projection: Projection, head_dim: int, rotary_dim: int) -> Projection:
    """Reorders each head, so that a partial RoPE's pairs lie half a head apart like any others.

    A score is a sum over the head, so it stays the same when queries and keys are reordered alike.
    """
    halves = np.arange(rotary_dim).reshape(2, -1), np.arange(rotary_dim, head_dim).reshape(2, -1)
    order = np.arange(len(projection.weight)).reshape(-1, head_dim)[:, np.hstack(halves).ravel()]
    rows = torch.from_numpy(order.ravel())
    bias = None if projection.bias is None else projection.bias[rows]
    return Projection(projection.weight[rows], bias)


def _concatenate(weights: list[torch.Tensor]) -> torch.Tensor:
    """In numpy where it can be: torch's threads are slow to meet on a busy machine."""
    if len({weight.dtype for weight in weights}) > 1:
        return torch.cat(weights)
    content = np.concatenate([weight.view(torch.uint8).numpy() for weight in weights])
    return torch.from_numpy(content).view(weights[0].dtype)
