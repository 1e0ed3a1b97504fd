"""A sampler with short ways to drive it, and the distribution that it should draw from."""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from tokenmill.params import SamplingParams
from tokenmill_worker.sampling.interface import Draw
from tokenmill_worker.sampling.sampler import BatchSampler

VOCAB = 701  # no multiple of any vector, word or block
PROCESSORS = ["tests.support.plugins:boost", "tests.support.plugins:faulty", "dry"]


class Bench:
    def __init__(self, card, kernels, device="cpu"):
        self.card, self.kernels, self.device = card, kernels, device
        self.sampler = BatchSampler(card, kernels, processors=PROCESSORS, max_batch=2)

    def resized(self, vocab_size):
        return Bench(replace(self.card, vocab_size=vocab_size), self.kernels, self.device)

    def open(self, prompt=(1,), output=(), choice=0, seed=0, **params):
        slot = self.sampler.open(SamplingParams(max_tokens=99, seed=seed, **params), choice, prompt)
        while not slot.ready:
            time.sleep(0.002)
        for token_id in output:
            slot.advance(token_id)
        return slot

    def tensor(self, logits):
        return torch.tensor(np.atleast_2d(logits), dtype=torch.float32, device=self.device)

    def sample(self, logits, slots):
        """With one row of logits, all the slots share it."""
        logits = self.tensor(logits)
        rows = [0] * len(slots) if len(logits) == 1 else list(range(len(slots)))
        return self.sampler.sample(logits, rows, slots)

    def draw_each(self, logits, requests):
        slots = [self.open(**request) for request in requests]
        outcomes = self.sample(logits, slots)
        for slot in slots:
            slot.close()
        return outcomes

    def draw(self, logits, **request):
        return self.draw_each(logits, [request])[0]

    def generate(self, logits, **request):
        """One token for each row of logits, in turn."""
        slot, token_ids = self.open(**request), []
        for row in logits:
            token_ids.append(self.sample(row, [slot])[0].token_id)
            slot.advance(token_ids[-1])
        slot.close()
        return token_ids


def random_logits(seed, *shape, spread=3.0):
    return (np.random.default_rng(seed).normal(size=shape or VOCAB) * spread).astype(np.float32)


def favouring(*token_ids, vocab_size=VOCAB):
    """Logits that rank these tokens first, in this order."""
    logits = np.zeros(vocab_size, np.float32)
    logits[list(token_ids)] = np.arange(len(token_ids), 0, -1)
    return logits


def exact_distribution(logits, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    """By the textbook, in float64, with none of the product's code."""
    logits = logits.astype(np.float64)
    shares = np.exp((logits - logits.max()) / temperature)
    ranking = sorted(range(len(logits)), key=lambda token: (-logits[token], token))
    kept = [token for token in ranking if shares[token] >= min_p][: top_k or None]
    if top_p < 1:
        ahead = (np.cumsum(shares[kept]) - shares[kept]) / shares[kept].sum()
        kept = [token for token, share in zip(kept, ahead, strict=True) if share < top_p]
    distribution = np.zeros(len(logits))
    distribution[kept] = shares[kept] / shares[kept].sum()
    return distribution


def assert_alike(outcome, expected):
    if not isinstance(expected, Draw) or expected.logprobs is None:
        assert outcome == expected
        return
    found, wanted = outcome.logprobs, expected.logprobs
    assert (outcome.token_id, found.rank) == (expected.token_id, wanted.rank)
    assert found.top_ids == wanted.top_ids
    assert [found.logprob, *found.top_logprobs] == pytest.approx(
        [wanted.logprob, *wanted.top_logprobs], abs=1e-5, rel=1e-6
    )
