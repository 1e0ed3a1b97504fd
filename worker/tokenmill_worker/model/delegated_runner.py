"""Runs a transformers model on our paged KV cache.

The model keeps its own attention and masks, so windows, ALiBi, soft caps and sinks need no code
here. Only its cache is replaced: sequences run together, padded on the left, and each layer's keys
and values are gathered from their blocks when that layer asks for them.

A sequence with fewer new tokens than the others in its pass gets dummies before them. Their keys
and values are never stored, and attention reads only what is stored, so no real token sees them.

transformers gives a whole pass LongRoPE's long frequencies if any position in it is past the short
context. So short and long sequences never share a pass, and where a long one is not yet that far,
one more dummy takes such a position.
"""

import inspect
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import compress
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.cache_utils import Cache, DynamicLayer

from tokenmill.errors import StartupError
from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.model.delegated_limits import count_cache_layers, short_context
from tokenmill_worker.model.delegated_passes import Pass, Planner, Span

_Pages: TypeAlias = list[torch.Tensor]
"""One layer's keys and values, each [slots, heads, head_dim]. Empty until the layer first runs."""


def without_cudnn_attention() -> AbstractContextManager[Any]:
    """torch prefers cuDNN on Hopper, which makes a plan for each new shape: here, at every step."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


class DelegatedModel:
    block_size = 16

    def __init__(self, network: Any, *, num_tokens: int, planner: Planner | None = None) -> None:
        self.num_blocks = -(-num_tokens // self.block_size)
        self.planner = planner or Planner()
        self._network = network
        config = network.config.get_text_config(decoder=True)
        num_layers = count_cache_layers(config)
        self._vocab_size = config.vocab_size
        self.short_context = short_context(config)
        self._pages: list[_Pages] = [[] for _ in range(num_layers)]
        self._parameters = frozenset(inspect.signature(network.forward).parameters)

    @property
    def bytes_per_token(self) -> int:
        """Known once the model has run."""
        return sum(tensor[0].nbytes for pages in self._pages for tensor in pages)

    def allocate_like(self, other: "DelegatedModel") -> None:
        """Takes the cache's memory now, in the shapes that another has found by running."""
        slots = self.num_blocks * self.block_size
        self._pages = [
            [tensor.new_empty((slots, *tensor.shape[1:])) for tensor in pages]
            for pages in other._pages
        ]

    def forward(self, batch: Batch) -> torch.Tensor:
        size = (len(batch.logit_rows), self._vocab_size)
        logits = torch.empty(size, dtype=torch.float32, device=self._network.device)
        blocks = self._tensor(batch.tables.blocks)
        spans = _spans(batch)
        marks = np.zeros(len(spans), bool) if batch.is_short is None else batch.is_short
        with torch.no_grad(), without_cudnn_attention():
            for is_short in (True, False):
                for each in self.planner.plan(compress(spans, marks == is_short)):
                    self._run(batch, blocks, each, logits, is_short)
        return logits

    def _run(
        self,
        batch: Batch,
        blocks: torch.Tensor,
        planned: Pass,
        logits: torch.Tensor,
        is_short: bool,
    ) -> None:
        """Fills in the rows of `logits` that belong to this pass."""
        _, count, length, num_kept = planned.shape
        if needs_far_dummy := not is_short and length <= self.short_context:
            count, length = count + 1, length + 1
        members, starts, ends, _ = np.array(planned.spans).T
        positions = ends[:, None] + np.arange(-count, 0)
        is_real = positions >= starts[:, None]
        firsts = batch.query_starts[members]
        # Where each token is in the batch. A dummy repeats the first real one.
        tokens = (
            np.maximum(positions, starts[:, None]) + (firsts - batch.positions[firsts])[:, None]
        )

        lengths, tables = self._tensor(np.stack([ends, batch.tables.starts[members]])[..., None])
        columns = lengths + torch.arange(-length, 0, device=blocks.device)
        # Padding repeats the sequence's first position: a mask would not hide a stale NaN.
        held = columns.clamp(min=0)
        read = blocks[tables + held // self.block_size] * self.block_size + held % self.block_size
        real = ... if is_real.all() else tuple(self._tensor(np.stack(is_real.nonzero())))
        slots = _Slots(self.num_blocks * self.block_size, read, read[:, -count:][real], real)
        layers: list[Any] = [_PagedLayer(pages, slots, length - count) for pages in self._pages]
        if needs_far_dummy:
            positions[:, 0] = self.short_context
        kept = self._call(batch.token_ids[tokens], positions, columns >= 0, Cache(layers), num_kept)

        member, column = (is_real & np.isin(tokens, batch.logit_rows)).nonzero()
        rows = np.searchsorted(batch.logit_rows, tokens[member, column])
        # Counted from the end, since a model may keep more rows than it was asked to.
        to_row, of_member, from_end = self._tensor(np.stack([rows, member, column - count]))
        logits[to_row] = kept[of_member, from_end].float()

    def _call(
        self, token_ids: Any, positions: Any, mask: torch.Tensor, cache: Cache, num_kept: int
    ) -> torch.Tensor:
        """Logits, [sequences, tokens, vocabulary], of at least the last `num_kept` tokens."""
        offered = {"position_ids": self._tensor(positions.clip(min=0)), "logits_to_keep": num_kept}
        arguments: dict[str, Any] = {
            name: value for name, value in offered.items() if name in self._parameters
        }
        arguments["cache" if "cache" in self._parameters else "past_key_values"] = cache
        output = self._network(
            input_ids=self._tensor(token_ids),
            attention_mask=mask.long(),
            use_cache=True,
            **arguments,
        )
        if not any(self._pages):
            raise StartupError("it keeps no keys and values, as with encoders and recurrent models")
        logits: torch.Tensor = output.logits
        return logits

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._network.device)


@dataclass(frozen=True, slots=True)
class _Slots:
    """Where a pass's tokens are in the cache."""

    total: int
    read: torch.Tensor  # [sequences, longest], ending with the new tokens
    written: torch.Tensor
    real: Any
    """Indexes [sequences, new tokens], and leaves out the dummies as `written` does."""


class _PagedLayer(DynamicLayer):
    """One layer's view of the cache, for one pass."""

    def __init__(self, pages: _Pages, slots: _Slots, past_length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_initialized = True
        self.keys = self.values = torch.empty(0)  # Mllama looks here for an image's, finds none
        self._pages = pages
        self._slots = slots
        self._length = past_length

    def get_seq_length(self) -> int:
        return self._length

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes and gives [sequences, heads, tokens, head_dim]."""
        states = [key_states.transpose(1, 2), value_states.transpose(1, 2)]
        if not self._pages:
            self._pages += [new.new_zeros((self._slots.total, *new.shape[2:])) for new in states]
        for stored, new in zip(self._pages, states, strict=True):
            stored[self._slots.written] = new[self._slots.real]
        self._length = self._slots.read.shape[1]
        keys, values = (stored[self._slots.read].transpose(1, 2) for stored in self._pages)
        return keys, values


def _spans(batch: Batch) -> list[Span]:
    firsts, stops = batch.query_starts[:-1], batch.query_starts[1:]
    starts = batch.positions[firsts]
    next_logits = np.append(batch.logit_rows, stops[-1])[np.searchsorted(batch.logit_rows, firsts)]
    bounds = np.stack([firsts, stops, next_logits]) + (starts - firsts)
    return [Span(sequence, *each) for sequence, each in enumerate(bounds.T.tolist())]
