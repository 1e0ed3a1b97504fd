"""Runs a decoder on a GPU: short steps as graphs, and long ones launch by launch."""

from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.kernels.interface import Projection
from tokenmill_worker.kernels.reference.forward import TorchKernels
from tokenmill_worker.model.decoder import Decoder
from tokenmill_worker.model.graphs import DecodeGraphs, capture_for

if TYPE_CHECKING:
    from tokenmill_worker.kernels.gpu.forward import TritonKernels


class Runner:
    """A `Model`. On the Triton kernels, `forward` returns without waiting for the device."""

    def __init__(
        self, decoder: Decoder[Projection, Tensor], kernels: TorchKernels, num_blocks: int
    ) -> None:
        self.num_blocks = num_blocks
        self.block_size = kernels.block_size
        self.caches = [kernels.new_cache(num_blocks) for _ in decoder.layers]
        self.graphs: DecodeGraphs | None = None
        self._vocab_size = len(decoder.embedding.weight)
        self._logits = partial(decoder.logits, self.caches)
        self._launch = kernels.bind(self._logits)

    def capture(
        self, kernels: "TritonKernels", max_batch: int, context_length: int, max_tokens: int = 0
    ) -> None:
        """`max_tokens` is the longest step with prompts or drafts."""
        logits = self._logits
        self.graphs = DecodeGraphs(
            lambda inputs: logits(kernels.step(inputs)),
            kernels,
            capture_for(kernels.device),
            vocab_size=self._vocab_size,
            max_batch=max_batch,
            table_width=min(context_length // self.block_size + 1, self.num_blocks),
            max_tokens=max_tokens,
        )

    def forward(self, batch: Batch) -> Tensor:
        self._check(batch)
        logits = self.graphs.replay(batch) if self.graphs else None
        return self._launch(batch) if logits is None else logits

    def _check(self, batch: Batch) -> None:
        """On the device a stray index would break the context, and end every job with it."""
        if not 0 <= batch.token_ids.min() <= batch.token_ids.max() < self._vocab_size:
            raise ValueError(f"a token is not in the vocabulary of {self._vocab_size}")
        blocks, starts = batch.tables.blocks, batch.tables.starts
        if not 0 <= blocks.min() <= blocks.max() < self.num_blocks:
            raise ValueError("a table names a block that the cache does not have")
        last_blocks = batch.positions[batch.query_starts[1:] - 1] // self.block_size
        if (starts[:-1] + last_blocks >= starts[1:]).any():
            raise ValueError("a position is beyond its block table")
