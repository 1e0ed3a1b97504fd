"""How many tokens the KV cache holds when nobody says."""

import os

import torch

from tokenmill.errors import StartupError
from tokenmill_worker.model.architecture import Architecture

_GIB = 2**30
_TOKENS_PER_SEQUENCE = 640
_MOST_CPU_BYTES = 4 * _GIB
_LEAST_CPU_TOKENS = 2048


def cpu_cache_tokens(bytes_per_token: int, context_length: int, max_batch: int) -> int:
    """One full context or a batch of short chats, within what workers sharing a host can spare."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    affordable = max(min(memory // 4, _MOST_CPU_BYTES) // bytes_per_token, _LEAST_CPU_TOKENS)
    wanted = max(context_length, max_batch * min(_TOKENS_PER_SEQUENCE, context_length))
    return min(wanted, affordable)


def cuda_cache_tokens(bytes_per_token: int, reserved_bytes: int, utilization: float) -> int:
    """What is left of the worker's share of the GPU, once the weights are on it."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    spare = int(total * utilization) - (total - free) - reserved_bytes
    if spare < bytes_per_token:
        raise StartupError(
            f"no room for a KV cache: {utilization:.0%} of the GPU's {total / _GIB:.1f} GiB may be "
            f"used, {(total - free) / _GIB:.1f} GiB is, and a step needs "
            f"{reserved_bytes / _GIB:.1f} GiB"
        )
    return spare // bytes_per_token


def step_bytes(architecture: Architecture, max_batch: int, max_step_tokens: int) -> int:
    """A generous estimate of the activations and logits that one step holds at once."""
    per_token = 8 * architecture.intermediate_size + 32 * architecture.hidden_size
    return max_step_tokens * per_token + max_batch * 16 * architecture.vocab_size + _GIB
