"""The reasons for which the engine cannot run a job at all."""

from tokenmill_worker.sampling.interface import RowFailure
from tokenmill_worker.scheduling.sequence import Sequence


def check_prompts(prompts: list[list[int]], context_length: int) -> RowFailure | None:
    """The front end checks all this too, but one job that slipped by would stop the whole batch."""
    for index, prompt in enumerate(prompts):
        if not prompt:
            return RowFailure("invalid_prompt", f"prompt {index} is empty")
        if min(prompt) < 0 or max(prompt) >= 2**31:
            return RowFailure("invalid_prompt", f"prompt {index} holds an impossible token id")
        if len(prompt) > context_length:
            return RowFailure(
                "context_length_exceeded",
                f"prompt {index} has {len(prompt)} tokens, and the context holds {context_length}",
            )
    return None


def too_large(sequence: Sequence, capacity: int) -> RowFailure:
    return RowFailure(
        "kv_cache_too_small",
        f"a sequence of {len(sequence.token_ids)} tokens cannot fit this worker's KV cache, "
        f"which holds {capacity}",
    )
