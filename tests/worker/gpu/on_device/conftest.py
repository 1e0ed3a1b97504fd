"""These tests use nothing of tests/conftest.py, which needs packages that a GPU host may lack."""

import os

import pytest
import torch

from benchmarks.gpu.records import stand_in_for_msgspec

stand_in_for_msgspec()


@pytest.fixture
def device(monkeypatch):
    if os.environ.get("TRITON_INTERPRET") != "1":
        return torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**30, 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 0)
    return torch.device("cpu")


@pytest.fixture
def dtype(device):
    """Without a card, float32 lets a comparison be strict."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32
