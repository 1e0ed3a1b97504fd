"""Checks a sampler on one row for each way through its kernels, at the model's vocabulary."""

import math
from collections.abc import Callable

import numpy as np
import torch

from tokenmill_worker.kernels import sampling as layout
from tokenmill_worker.kernels.reference.sampling import TorchSampling
from tokenmill_worker.kernels.sampling import NONE, SamplingKernels, SlotTable, Step, Words
from tokenmill_worker.selfcheck.comparison import Comparison, compare

_TOLERANCE = 1e-3  # of a logprob. Tokens and ranks must be equal
_ALTERNATIVES = 3


def compare_sampler(
    make_kernels: Callable[[], SamplingKernels], vocab_size: int, device: torch.device
) -> Comparison:
    def measure_error() -> float:
        actual = _sample(make_kernels(), vocab_size, device)
        expected = _sample(TorchSampling(), vocab_size, device)
        reals = np.arange(layout.LOGPROB, actual.shape[1], 2)
        if not np.array_equal(np.delete(actual, reals, 1), np.delete(expected, reals, 1)):
            return math.inf
        return float(np.abs(actual.view(np.float32) - expected.view(np.float32))[:, reals].max())

    return compare("sampler", device, measure_error, _TOLERANCE)


def slot_header(
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p_gap: float = -math.inf,
    num_alternatives: int = _ALTERNATIVES,
    processed: bool = False,
) -> Words:
    """With penalties, which apply once the slot has entries."""
    words = np.zeros(layout.FIRST_ENTRY, np.int32)
    reals = words.view(np.float32)
    reals[layout.INVERSE_TEMPERATURE] = temperature and 1 / temperature
    reals[[layout.MIN_P_GAP, layout.TOP_P]] = min_p_gap, top_p
    reals[[layout.REPETITION_PENALTY, layout.PRESENCE_PENALTY]] = 1.25, 0.5
    reals[layout.FREQUENCY_PENALTY] = 0.25
    words[[layout.TOP_K, layout.SEED_LOW, layout.SEED_HIGH]] = top_k, 12_345, -6789
    words[[layout.NUM_ALTERNATIVES, layout.PROCESSED_LOGPROBS]] = num_alternatives, processed
    return words


def _sample(kernels: SamplingKernels, vocab_size: int, device: torch.device) -> Words:
    """Two steps. The second adds masks, and entries that penalise what the first one drew."""
    headers = [
        slot_header(temperature=0),
        slot_header(min_p_gap=-4),
        slot_header(top_k=min(40, vocab_size - 1), top_p=0.9, processed=True),
        slot_header(temperature=1.5, top_p=0.95),
        slot_header(top_k=vocab_size // 2),
    ]
    table, rows = SlotTable(len(headers)), range(len(headers))
    for row in rows:
        table.write(row, 0, headers[row])
    generator = np.random.default_rng(0)
    logits = torch.from_numpy(4 * generator.standard_normal((len(rows), vocab_size), np.float32))
    masks = generator.integers(-(2**31), 2**31, (1, -(-vocab_size // 32)), np.int32)

    def run(draws: list[tuple[int, ...]], has_edits: bool) -> Words:
        step = Step(np.array(draws, np.int32), masks, has_edits, len(rows), _ALTERNATIVES)
        results = kernels.sample(logits.to(device, copy=True), table, step).copy()
        table.changes.clear()
        return results

    plain = run([(row, row, row, NONE, NONE, NONE) for row in rows], has_edits=False)
    for row, token in enumerate(plain[:, layout.TOKEN].clip(0, vocab_size - 1).tolist()):
        table.write(row, layout.NUM_ENTRIES, [1, token, 0, 2])
    copies = [NONE if header[layout.PROCESSED_LOGPROBS] else r for r, header in enumerate(headers)]
    draws = [(row, row, 9 + row, 0 if row % 2 else NONE, copies[row], NONE) for row in rows]
    return np.concatenate([plain, run(list(draws), has_edits=True)])
