"""How many tokens the KV cache holds when nobody says."""

import os

import torch

from tokenmill.errors import StartupError
from tokenmill_worker.model.architecture import Architecture
from tokenmill_worker.scheduling.scheduler import MAX_SCORED_TOKENS
from tokenmill_worker.speculation.propose import max_drafting_tokens

_GIB = 2**30
_TOKENS_PER_SEQUENCE = 640
_MOST_CPU_BYTES = 4 * _GIB
_LEAST_CPU_TOKENS = 2048
_CUDA_CONTEXT_BYTES = 3 * _GIB // 4  # an estimate: torch does not count it


def cpu_cache_tokens(bytes_per_token: int, context_length: int, max_batch: int) -> int:
    """One full context or a batch of short chats, within what workers sharing a host can spare."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    affordable = max(min(memory // 4, _MOST_CPU_BYTES) // bytes_per_token, _LEAST_CPU_TOKENS)
    wanted = max(context_length, max_batch * min(_TOKENS_PER_SEQUENCE, context_length))
    return min(wanted, affordable)


def cuda_cache_tokens(
    bytes_per_token: int, reserved_bytes: int, utilization: float, wanted: int | None = None
) -> int:
    """What is left of the worker's share of the GPU once the weights are on it, or `wanted`."""
    spare, account = _spare_bytes(utilization)
    tokens = (spare - reserved_bytes) // bytes_per_token
    if tokens < (wanted or 1):
        size = f" of {wanted} tokens ({_gib(wanted * bytes_per_token)})" if wanted else ""
        raise StartupError(
            f"no room for a KV cache{size}: {account}, and a step needs {_gib(reserved_bytes)}"
        )
    return wanted or tokens


def check_weights_fit(weight_bytes: int, utilization: float) -> None:
    spare, account = _spare_bytes(utilization)
    if weight_bytes > spare:
        raise StartupError(
            f"the model does not fit: {account}, and its weights need {_gib(weight_bytes)}"
        )


def count_weights(architecture: Architecture) -> int:
    """In the matrices. Norms and biases are next to nothing."""
    geometry = architecture.geometry
    attention = 2 * (geometry.num_heads + geometry.num_kv_heads) * geometry.head_dim
    layers = len(architecture.windows) * (attention + 3 * architecture.intermediate_size)
    tables = architecture.vocab_size * (1 if architecture.tied_embeddings else 2)
    return architecture.hidden_size * (layers + tables)


def most_logit_rows(max_batch: int, max_step_tokens: int) -> int:
    """In one step."""
    return max(max_batch + MAX_SCORED_TOKENS, max_drafting_tokens(max_step_tokens))


def sampler_bytes(max_batch: int, vocab_size: int) -> int:
    """Raw copies of the logits, in a buffer that grows by doubling, and room for its code."""
    return 3 * 4 * max_batch * vocab_size + 2**28


def spare_bytes(utilization: float) -> int:
    return _spare_bytes(utilization)[0]


def _spare_bytes(utilization: float) -> tuple[int, str]:
    """What the worker may still take of the GPU, and how that comes about."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    # The driver's figure includes other workers on the card, which have shares of their own.
    own = min(torch.cuda.memory_reserved() + _CUDA_CONTEXT_BYTES, total - free)
    account = (
        f"this worker may use {utilization:.0%} of the GPU's {_gib(total)} and holds {_gib(own)}, "
        f"{_gib(free)} is free"
    )
    return min(int(total * utilization) - own, free), account


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / _GIB:.1f} GiB"
