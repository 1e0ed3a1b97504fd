"""The sampling kernels in plain torch: one row at a time, with a sort. Runs on any device."""

import math

import numpy as np
import torch

from tokenmill.logprobs import LOWEST_LOGPROB
from tokenmill_worker.kernels import sampling as layout
from tokenmill_worker.kernels.sampling import NONE, SlotTable, Step, Words

_WORD = 0xFFFFFFFF


class TorchSampling:
    def sample(self, logits: torch.Tensor, table: SlotTable, step: Step) -> Words:
        draws = step.draws.tolist()
        raw_copies = {}
        for draw in draws:
            row = logits[draw[layout.LOGITS_ROW]]
            if draw[layout.RAW_COPY] != NONE:
                raw_copies[draw[layout.RAW_COPY]] = row.clone()
            if draw[layout.MASK] != NONE:
                _apply_mask(row, step.masks[draw[layout.MASK]])
            _apply_entries(row, table.words[draw[layout.SLOT]])
        if step.after_edits:
            step.after_edits()
        results = np.zeros(step.result_shape, np.int32)
        for draw, result in zip(draws, results, strict=True):
            row = logits[draw[layout.LOGITS_ROW]]
            raw = raw_copies.get(draw[layout.RAW_COPY], row)
            _sample_row(row, raw, table.words[draw[layout.SLOT]], draw, result)
        return results


def philox(key: tuple[int, int], counter: tuple[int, int, int, int]) -> tuple[int, int, int, int]:
    """Philox-4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    (k0, k1), (c0, c1, c2, c3) = key, counter
    for _ in range(10):
        a, b = 0xD2511F53 * c0, 0xCD9E8D57 * c2
        c0, c1, c2, c3 = (b >> 32) ^ c1 ^ k0, b & _WORD, (a >> 32) ^ c3 ^ k1, a & _WORD
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return c0, c1, c2, c3


def _apply_mask(row: torch.Tensor, mask: Words) -> None:
    allowed = np.unpackbits(mask.view(np.uint8), count=len(row), bitorder="little")
    # Adding leaves a NaN in place, to be found later.
    row += torch.where(torch.from_numpy(allowed).to(row.device).bool(), 0.0, -math.inf)


def _apply_entries(row: torch.Tensor, slot: Words) -> None:
    if not slot[layout.NUM_ENTRIES]:
        return
    words = slot[layout.FIRST_ENTRY :][: slot[layout.NUM_ENTRIES] * layout.ENTRY_WORDS]
    entries = torch.from_numpy(words).to(row.device).view(-1, layout.ENTRY_WORDS)
    tokens, counts = entries[:, layout.ENTRY_TOKEN].long(), entries[:, layout.ENTRY_COUNT]
    repetition = _real(slot, layout.REPETITION_PENALTY)
    values = row[tokens] + entries[:, layout.ENTRY_BIAS].view(torch.float32)
    penalised = torch.where(values > 0, values / repetition, values * repetition)
    values = torch.where(counts >= 0, penalised, values)
    cost = counts * _real(slot, layout.FREQUENCY_PENALTY) + _real(slot, layout.PRESENCE_PENALTY)
    row[tokens] = torch.where(counts > 0, values - cost, values)


def _sample_row(
    row: torch.Tensor, raw: torch.Tensor, slot: Words, draw: list[int], result: Words
) -> None:
    best = float(row.max())
    if not math.isfinite(best):
        result[layout.TOKEN] = layout.NOTHING_TO_DRAW if best < 0 else layout.INVALID_LOGITS
        return
    scale = _real(slot, layout.INVERSE_TEMPERATURE)
    survivors = None
    if draw[layout.GIVEN_TOKEN] != NONE:
        result[layout.TOKEN] = draw[layout.GIVEN_TOKEN]
    elif scale == 0:
        result[layout.TOKEN] = int(row.argmax())
    else:
        weights = _weights(row, scale)
        survivors = _filter(row, weights, slot)
        result[layout.TOKEN] = _draw(weights * survivors, slot, draw[layout.POSITION])
    if slot[layout.NUM_ALTERNATIVES] == NONE:
        return
    if slot[layout.PROCESSED_LOGPROBS]:
        _report(row, scale or 1.0, survivors, int(slot[layout.NUM_ALTERNATIVES]), result)
    else:
        _report(raw, 1.0, None, int(slot[layout.NUM_ALTERNATIVES]), result)


def _weights(row: torch.Tensor, scale: float) -> torch.Tensor:
    return (((row - row.max()) * scale).exp() * layout.UNIT_WEIGHT).round().long()


def _filter(row: torch.Tensor, weights: torch.Tensor, slot: Words) -> torch.Tensor:
    survivors = row >= row.max() + _real(slot, layout.MIN_P_GAP)
    top_k, top_p = int(slot[layout.TOP_K]), _real(slot, layout.TOP_P)
    if not top_k and top_p == 1:
        return survivors
    ranking = row.argsort(descending=True, stable=True)
    count = min(int(survivors.sum()), top_k or len(row))
    if top_p < 1:
        sums = weights[ranking[:count]].cumsum(0)
        count = int((sums < math.ceil(top_p * int(sums[-1]))).sum()) + 1
    survivors[ranking[count:]] = False
    return survivors


def _draw(weights: torch.Tensor, slot: Words, position: int) -> int:
    key = int(slot[layout.SEED_LOW]) & _WORD, int(slot[layout.SEED_HIGH]) & _WORD
    high, low, _, _ = philox(key, (position, int(slot[layout.CHOICE]), 0, 0))
    fraction = (high << 21 | low >> 11) * 2.0**-53
    sums = weights.cumsum(0)
    total = int(sums[-1])
    return int((sums <= min(int(fraction * total), total - 1)).sum())


def _report(
    row: torch.Tensor, scale: float, survivors: torch.Tensor | None, count: int, result: Words
) -> None:
    scaled = ((row - row.max()) * scale).double()
    if survivors is not None:
        scaled[~survivors] = -math.inf
    logprobs = scaled.log_softmax(0).clamp(min=LOWEST_LOGPROB).float()
    token, reals = int(result[layout.TOKEN]), result.view(np.float32)
    result[layout.RANK] = int((row > row[token]).sum()) + 1
    reals[layout.LOGPROB] = float(logprobs[token])
    if count:
        contenders = (row >= row.topk(count).values[-1]).nonzero().flatten()
        top = contenders[row[contenders].argsort(descending=True, stable=True)[:count]]
        result[layout.FIRST_ALTERNATIVE :: 2][:count] = top.tolist()
        reals[layout.FIRST_ALTERNATIVE + 1 :: 2][:count] = logprobs[top].tolist()


def _real(slot: Words, field: int) -> float:
    return float(slot.view(np.float32)[field])
