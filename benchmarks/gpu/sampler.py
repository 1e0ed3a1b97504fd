"""The sampling kernels, against the usual way to filter in torch, which is to sort."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.gpu.meter import Meter
from tokenmill_worker.kernels.gpu.sampling.backend import TritonSampling
from tokenmill_worker.kernels.sampling import NONE, SlotTable, Step
from tokenmill_worker.selfcheck.sampling import slot_header


def sampler_lines(meter: Meter, count: int = 256, vocab_size: int = 128_256) -> Iterator[str]:
    logits = 4 * torch.randn((count, vocab_size), device=meter.device)
    draws = np.array([(row, row, row, NONE, NONE, NONE) for row in range(count)], np.int32)
    step = Step(draws, np.empty((0, 1), np.int32))
    yield f"sampler, batch {count}, vocabulary {vocab_size:,}"
    for top_k in (50, 0):
        header, table = slot_header(top_k=top_k, top_p=0.9, num_alternatives=NONE), SlotTable(count)
        table.words[:, : len(header)] = header
        ours = meter.time(partial(TritonSampling(meter.device.type).sample, logits, table, step))
        theirs = meter.time(partial(_sample_by_sorting, logits, top_k, 0.9))
        yield (
            f"  top-k {top_k or 'off'}, top-p 0.9: {ours * 1e3:.3f} ms, "
            f"{theirs / ours:.1f} times as fast as a torch sort"
        )


def _sample_by_sorting(logits: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    ranked, token_ids = logits.sort(descending=True)
    shares = ranked[:, : top_k or None].softmax(1)
    shares.masked_fill_(shares.cumsum(1) - shares >= top_p, 0)
    places = (shares / torch.empty_like(shares).exponential_()).argmax(1, keepdim=True)
    return token_ids.gather(1, places).cpu()
