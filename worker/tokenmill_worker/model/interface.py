"""What the engine asks of a model."""

from typing import Protocol

import torch

from tokenmill_worker.kernels.batch import Batch


class Model(Protocol):
    """A causal language model together with its paged KV cache."""

    @property
    def num_blocks(self) -> int: ...

    @property
    def block_size(self) -> int: ...

    def forward(self, batch: Batch) -> torch.Tensor:
        """Writes the batch's keys and values, and returns float32 logits, [rows, vocabulary].

        The caller may overwrite the result, which holds until the next call.
        """
        ...
