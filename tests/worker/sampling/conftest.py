"""Runs a test on each set of kernels. The interpreted set needs a process of its own."""

import os
from dataclasses import replace

import pytest
import torch

from tests.worker.sampling.bench import VOCAB, Bench
from tokenmill_worker.kernels.reference.sampling import TorchSampling
from tokenmill_worker.sampling.sampler import tuned_kernels

_ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]
if os.environ.get("TRITON_INTERPRET") == "1":
    _BACKENDS = ["interpreted"]
else:
    _BACKENDS = ["torch", "numba", pytest.param("cuda", marks=_ON_GPU)]


@pytest.fixture(scope="session")
def small_card(card):
    return replace(card, vocab_size=VOCAB, eos_token_ids=frozenset({0, 2}))


@pytest.fixture(scope="session", params=_BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def bench(small_card, backend):
    if backend == "torch":
        return Bench(small_card, TorchSampling())
    if backend == "numba":
        return Bench(small_card, tuned_kernels("cpu", threads=2))
    from tokenmill_worker.kernels.gpu.sampling.backend import TritonSampling

    if backend == "cuda":
        return Bench(small_card, TritonSampling(), "cuda")
    return Bench(small_card, TritonSampling("cpu", block=256))


@pytest.fixture(scope="session")
def twin(small_card):
    return Bench(small_card, TorchSampling())
