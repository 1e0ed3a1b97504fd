"""Runs a transformers model on our paged KV cache.

The model keeps its own attention and masks, so windows, ALiBi, soft caps and sinks need no code
here. Only its cache is replaced: sequences with equally many new tokens run together, padded on the
left, and each layer's keys and values are gathered from their blocks when that layer asks for them.
"""

import inspect
from collections import defaultdict
from typing import Any, TypeAlias

import numpy as np
import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from tokenmill.errors import StartupError
from tokenmill_worker.kernels.batch import Batch

_Pages: TypeAlias = list[torch.Tensor]
"""One layer's keys and values, each [slots, heads, head_dim]. Empty until the layer first runs."""

_CHEAP_PADDING = 256  # up to this length, padding costs less than another pass over the weights


class DelegatedModel:
    block_size = 16

    def __init__(self, network: Any, *, num_tokens: int) -> None:
        self.num_blocks = -(-num_tokens // self.block_size)
        self._network = network
        config = network.config.get_text_config(decoder=True)
        if not all(isinstance(layer, DynamicLayer) for layer in DynamicCache(config=config).layers):
            raise StartupError(
                "it has state-space or other recurrent layers, which cannot be paged"
            )
        self._vocab_size = config.vocab_size
        self._max_length = _longest_with_fixed_rope(config)
        self._pages: list[_Pages] = [[] for _ in range(config.num_hidden_layers)]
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
        if self._max_length is not None and batch.positions.max() >= self._max_length:
            raise ValueError(
                f"this model changes its RoPE after {self._max_length} tokens, "
                "which is not supported through transformers"
            )
        owners = np.searchsorted(batch.query_starts, batch.logit_rows, side="right") - 1
        from_end = batch.logit_rows - batch.query_starts[owners + 1]  # -1 is a sequence's last
        logits = torch.empty((len(owners), self._vocab_size), device=self._network.device)
        for members in _group(batch):
            rows = np.flatnonzero(np.isin(owners, members))
            kept = self._run(batch, members, num_kept=-int(from_end[rows].min(initial=-1)))
            logits[rows] = kept[np.searchsorted(members, owners[rows]), from_end[rows]].float()
        return logits

    def _run(self, batch: Batch, members: list[int], num_kept: int) -> torch.Tensor:
        """Logits, [members, tokens, vocabulary], of at least the last `num_kept` tokens."""
        count = batch.query_starts[members[0] + 1] - batch.query_starts[members[0]]
        tokens = batch.query_starts[members, None] + np.arange(count)
        lasts = batch.positions[tokens[:, -1:]]
        positions = lasts - np.arange(lasts.max(), -1, -1)  # negative where padded
        # Padding repeats the sequence's first position: a mask would not hide a stale NaN.
        written = np.maximum(positions, 0)
        blocks = np.take_along_axis(batch.block_tables[members], written // self.block_size, axis=1)
        slots = self._tensor(blocks * self.block_size + written % self.block_size)
        num_slots = self.num_blocks * self.block_size
        layers: list[Any] = [_PagedLayer(pages, num_slots, slots, count) for pages in self._pages]
        offered = {
            "position_ids": self._tensor(batch.positions[tokens]),
            "logits_to_keep": num_kept,
        }
        arguments: dict[str, Any] = {
            name: value for name, value in offered.items() if name in self._parameters
        }
        arguments["cache" if "cache" in self._parameters else "past_key_values"] = Cache(layers)
        with torch.no_grad():
            output = self._network(
                input_ids=self._tensor(batch.token_ids[tokens]),
                attention_mask=self._tensor(positions >= 0),
                use_cache=True,
                **arguments,
            )
        if not any(self._pages):
            raise StartupError("it keeps no keys and values, as with encoders and recurrent models")
        logits: torch.Tensor = output.logits
        return logits

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._network.device)


class _PagedLayer(DynamicLayer):
    """One layer's view of the cache, for one pass."""

    def __init__(self, pages: _Pages, num_slots: int, slots: torch.Tensor, num_new: int) -> None:
        """`slots` is [sequences, longest], and ends with those of the new tokens."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_initialized = True
        self._pages = pages
        self._num_slots = num_slots
        self._slots = slots
        self._length = slots.shape[1] - int(num_new)

    def get_seq_length(self) -> int:
        return self._length

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes and gives [sequences, heads, tokens, head_dim]."""
        states = [key_states.transpose(1, 2), value_states.transpose(1, 2)]
        if not self._pages:
            self._pages += [new.new_empty((self._num_slots, *new.shape[2:])) for new in states]
        for stored, new in zip(self._pages, states, strict=True):
            stored[self._slots[:, self._length :]] = new
        self._length = self._slots.shape[1]
        keys, values = (stored[self._slots].transpose(1, 2) for stored in self._pages)
        return keys, values


def _group(batch: Batch) -> list[list[int]]:
    """Sequences with equally many new tokens, and at most four times apart in length."""
    counts = np.diff(batch.query_starts).tolist()
    lasts = batch.positions[batch.query_starts[1:] - 1].tolist()
    groups = defaultdict(list)
    for sequence, (count, last) in enumerate(zip(counts, lasts, strict=True)):
        groups[count, ((last // _CHEAP_PADDING).bit_length() + 1) // 2].append(sequence)
    return list(groups.values())


def _longest_with_fixed_rope(config: Any) -> int | None:
    """LongRoPE rotates a whole batch differently once any sequence in it passes this length."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    length: int = rope.get("original_max_position_embeddings", config.max_position_embeddings)
    return length
