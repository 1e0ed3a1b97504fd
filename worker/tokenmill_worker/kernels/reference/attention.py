"""Paged attention by gathering each sequence's keys and values."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tokenmill_worker.kernels.batch import Batch

_weigh_grouped = partial(scaled_dot_product_attention, enable_gqa=True)


@dataclass(frozen=True, slots=True)
class Bucket:
    """Sequences that are attended to in one call."""

    tokens: torch.Tensor  # [sequences, new tokens]: rows of the batch
    slots: torch.Tensor  # [sequences, longest]: rows of the cache
    visible: torch.Tensor  # [sequences, 1, new tokens, longest]


def cache_slots(batch: Batch, block_size: int) -> torch.Tensor:
    """The row of the cache that each of the batch's tokens is written to."""
    owners = np.repeat(np.arange(len(batch.block_tables)), np.diff(batch.query_starts))
    blocks = batch.block_tables[owners, batch.positions // block_size].astype(np.int64)
    return torch.from_numpy(blocks * block_size + batch.positions % block_size)


def make_buckets(
    batch: Batch, block_size: int, window: int | None, device: torch.device
) -> list[Bucket]:
    """Groups sequences with as many new tokens, and so alike in length that padding is cheap."""
    counts = np.diff(batch.query_starts)
    lengths = batch.positions[batch.query_starts[1:] - 1] + 1
    members = defaultdict(list)
    for sequence, (count, length) in enumerate(zip(counts.tolist(), lengths.tolist(), strict=True)):
        members[count, length.bit_length()].append(sequence)
    return [
        _make_bucket(batch, sequences, count, block_size, window, device)
        for (count, _), sequences in members.items()
    ]


def _make_bucket(
    batch: Batch,
    sequences: list[int],
    count: int,
    block_size: int,
    window: int | None,
    device: torch.device,
) -> Bucket:
    tokens = batch.query_starts[sequences, None] + np.arange(count)
    queries = batch.positions[tokens]
    reach = window or int(queries.max()) + 1
    firsts = np.maximum(queries[:, :1] - reach + 1, 0)
    keys = firsts + np.arange((queries[:, -1:] - firsts).max() + 1)
    # Padding repeats the sequence's last position: a mask would not hide a stale NaN.
    written = np.minimum(keys, queries[:, -1:])
    blocks = np.take_along_axis(batch.block_tables[sequences], written // block_size, axis=1)
    slots = blocks.astype(np.int64) * block_size + written % block_size
    query_positions = torch.from_numpy(queries).to(device)[:, None, :, None]
    key_positions = torch.from_numpy(keys).to(device)[:, None, None, :]
    visible = (key_positions <= query_positions) & (key_positions > query_positions - reach)
    return Bucket(torch.from_numpy(tokens).to(device), torch.from_numpy(slots).to(device), visible)


def attend(
    queries: torch.Tensor, cache: torch.Tensor, buckets: list[Bucket], gain: float = 1.0
) -> torch.Tensor:
    """Queries are [tokens, heads, head_dim], and the cache is [2, slots, kv_heads, head_dim]."""
    attended = torch.empty_like(queries)
    weigh = weigh_ungrouped if queries.is_cuda else _weigh_grouped
    scale = gain / math.sqrt(queries.shape[2])
    for bucket in buckets:
        keys, values = cache[:, bucket.slots].transpose(2, 3)
        own = queries[bucket.tokens].transpose(1, 2)
        mixed = weigh(own, keys, values, bucket.visible, scale=scale)
        attended[bucket.tokens] = mixed.transpose(1, 2)
    return attended


def weigh_ungrouped(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor,
    scale: float | None = None,
) -> torch.Tensor:
    """On CUDA, the fused kernel that takes a mask takes no groups, and cuDNN plans each length."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
