"""Measures what a pass through transformers takes of a GPU, and divides the card accordingly.

A pass's peak is the largest of several sums, each of terms that grow with one of its sizes. So a
trial's whole peak, divided by one of its sizes, is an upper bound on the cost of that size. The
bound is close if that size dominates the trial, which it does the more, the larger the trial is.
"""

import gc
import math
from dataclasses import replace

import numpy as np
import torch

from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.loading import capacity
from tokenmill_worker.loading.gpu import Limits
from tokenmill_worker.model.delegated_passes import Budget, Costs, Shape
from tokenmill_worker.model.delegated_runner import DelegatedModel

# A larger pass would be no faster, and its memory serves better as cache.
_MOST_PASS_BYTES = 4 * 2**30
_MOST_PASS_SHARE = 1 / 8  # of the room that the weights leave
_FRAGMENTATION = 1.25  # torch holds more than its tensors take
_SMALLEST_TRIAL_PAIRS = 1024


def divide_memory(trial: DelegatedModel, vocab_size: int, limits: Limits) -> tuple[Budget, int]:
    """The budget of a pass, and the tokens of the KV cache. `trial` has run, and has no budget."""
    rows = capacity.most_logit_rows(limits.max_batch, limits.max_step_tokens)
    # A step's logits may still be in use when the next step makes its own.
    beside = 2 * 4 * rows * vocab_size + capacity.sampler_bytes(limits.max_batch, vocab_size)
    room = max(capacity.spare_bytes(limits.share) - beside, 0)
    most = min(
        _MOST_PASS_BYTES,
        int(room * _MOST_PASS_SHARE),
        (room - (limits.cache_tokens or 0) * trial.bytes_per_token) // 2,
    )
    context = limits.context_length
    costs = _measure(
        trial, limits.max_step_tokens, min(context, limits.cache_tokens or context), most
    )

    per_token = trial.bytes_per_token + costs.per_gathered_token + costs.per_pair
    longest = min(context, (limits.cache_tokens or room // per_token) + trial.block_size)
    prefill = costs.bytes_for(Shape(1, limits.max_step_tokens, longest, rows))
    decode = costs.bytes_for(Shape(limits.max_batch, 1, longest, 1))
    one_token = costs.bytes_for(Shape(1, 1, longest, 1))  # which cannot be cut
    budget = Budget(costs, max(min(prefill + decode, most), one_token))
    return budget, capacity.cuda_cache_tokens(
        trial.bytes_per_token, budget.num_bytes + beside, limits.share, limits.cache_tokens
    )


def _measure(model: DelegatedModel, step_tokens: int, context: int, most_bytes: int) -> Costs:
    gc.collect()  # what is freed during a trial would hide part of its peak
    # Half, since some models have a few positions fewer than they state.
    longest = max(context // 2, 4)
    short = min(64, longest - 1)
    long = max(min(step_tokens, longest // 2), 2)

    def run(sequences: int, new: int, past: int, rows: int = 1) -> tuple[Shape, int]:
        return _run_largest(model, _ladder(sequences, new, past, rows), most_bytes)

    # Several new tokens on a past need a mask, and with a mask grouped keys are copied for each
    # head. One new token, or no past, needs none, and may take another kernel.
    tokens, tokens_peak = run(max(step_tokens // short, 1), short, 1)
    gathers = [run(8, new, min(longest, 2048) - new) for new in (1, 2)]
    pairs, pairs_peak = run(1, long, longest - long)
    logits, logits_peak = run(1, short, 1, rows=short)
    costs = Costs(
        per_pass=_peak_bytes(model, Shape(1, 1, 1, 1)),
        per_new_token=math.ceil(tokens_peak / (tokens.sequences * tokens.new)),
        per_gathered_token=max(
            math.ceil(peak / (it.sequences * it.length)) for it, peak in gathers
        ),
        per_pair=math.ceil(pairs_peak / pairs.pairs),
        per_row=math.ceil(logits_peak / logits.rows),
    )
    # Without a past, pairs dominate only if that other kernel stores every score.
    square, square_peak = run(1, min(step_tokens, longest), 0)
    if square_peak > costs.bytes_for(square):
        return replace(costs, per_pair=math.ceil(square_peak / square.pairs))
    return costs


def _ladder(sequences: int, new: int, past: int, rows: int) -> list[Shape]:
    """Trials that grow from a small one to this size."""
    shapes: list[Shape] = []
    while not shapes or shapes[-1].pairs > _SMALLEST_TRIAL_PAIRS:
        length = (new + past) | 1  # attention copies a mask whose rows are not aligned
        shapes.append(Shape(sequences, new if past else length, length, min(rows, new)))
        if sequences > 1:
            sequences //= 2
        elif past > 8 * new:
            past //= 2
        else:
            new //= 2
    return shapes[::-1]


def _run_largest(model: DelegatedModel, ladder: list[Shape], most_bytes: int) -> tuple[Shape, int]:
    """The last trial that was sure to fit, judging by the one before it, and its peak."""
    shape, peak = ladder[0], _peak_bytes(model, ladder[0])
    for larger in ladder[1:]:
        if peak * larger.pairs > most_bytes * shape.pairs:  # no size grows faster than the pairs
            break
        shape, peak = larger, _peak_bytes(model, larger)
    return shape, peak


def _peak_bytes(model: DelegatedModel, shape: Shape) -> int:
    sequences, new, length, rows = shape
    tokens = np.arange(sequences * new, dtype=np.int32).reshape(sequences, new)
    # Only sizes matter, so one block stands for all. Equal tokens crowd the same experts of a
    # mixture, which is its worst case.
    batch = Batch(
        token_ids=np.zeros(tokens.size, np.int32),
        positions=np.tile(np.arange(length - new, length, dtype=np.int32), sequences),
        query_starts=np.arange(0, tokens.size + 1, new, dtype=np.int32),
        block_tables=np.zeros((sequences, -(-length // model.block_size)), np.int32),
        logit_rows=tokens[:, -rows:].flatten(),
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.forward(batch)
    return int((torch.cuda.max_memory_allocated() - before) * _FRAGMENTATION)
