"""The decoder of every native family, written once for all kernel sets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from tokenmill_worker.kernels.interface import Cache, Matrix, Rows, Step, Vector


@dataclass(frozen=True, slots=True)
class Layer(Generic[Matrix, Vector]):
    attention_norm: Vector
    qkv: Matrix
    qk_norms: tuple[Vector, Vector] | None
    window: int | None
    output: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix
    rope: int = 0
    update_norms: tuple[Vector, Vector] | None = None
    """For the results of attention and of the MLP."""


@dataclass(frozen=True, slots=True)
class Decoder(Generic[Matrix, Vector]):
    embedding: Matrix
    layers: Sequence[Layer[Matrix, Vector]]
    final_norm: Vector
    head: Matrix
    embedding_scale: float = 1.0

    def logits(self, caches: Sequence[Cache], step: Step[Matrix, Vector, Cache, Rows]) -> Rows:
        # A kernel set written for release 1 takes no scale or rope, and runs the models without.
        scale = (self.embedding_scale,) if self.embedding_scale != 1 else ()
        update, residual = step.embed(self.embedding, *scale), None
        for layer, cache in zip(self.layers, caches, strict=True):
            normed, residual = step.add_norm(update, residual, layer.attention_norm)
            qkv = step.linear(normed, layer.qkv)
            rope = (layer.rope,) if layer.rope else ()
            queries = step.rotate_and_cache(qkv, cache, layer.qk_norms, *rope)
            attended = step.attend(queries, cache, layer.window)
            if layer is self.layers[-1]:
                # Every key and value is cached now, so the other tokens have done their part.
                attended, residual = step.select(attended), step.select(residual)
            update = step.linear(attended, layer.output)
            if layer.update_norms:
                update = step.norm(update, layer.update_norms[0])
            normed, residual = step.add_norm(update, residual, layer.mlp_norm)
            update = step.linear(step.gated_linear(normed, layer.gate_up), layer.down)
            if layer.update_norms:
                update = step.norm(update, layer.update_norms[1])
        normed, _ = step.add_norm(update, residual, self.final_norm)
        return step.linear(normed, self.head)
