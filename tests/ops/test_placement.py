import importlib.metadata
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill_ops.supervisor.placement import assign_gpus, find_gpus, share_cores


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    """A stand-in for the driver's tool, and a torch that claims to have CUDA."""
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho GPU-aaa\necho GPU-bbb\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "2.13.0")


@given(st.integers(1, 64), st.integers(1, 80))
def test_cores_are_shared_evenly_and_all_used(num_cores, num_workers):
    cores = list(range(100, 100 + num_cores))
    shares = share_cores(cores, num_workers)
    sizes = [len(share) for share in shares]
    assert len(shares) == num_workers
    assert {core for share in shares for core in share} == set(cores)
    assert sum(sizes) == max(num_cores, num_workers)
    assert max(sizes) - min(sizes) <= 1


@given(st.integers(1, 8), st.integers(1, 4), st.integers(1, 8))
def test_gpus_are_shared_only_when_there_are_too_few(num_gpus, num_models, max_workers):
    rows = assign_gpus([str(gpu) for gpu in range(num_gpus)], num_models, max_workers)
    if num_gpus >= num_models * max_workers:
        assert len({gpu for row in rows for gpu in row}) == num_models * max_workers
    assert len({row[0] for row in rows}) == min(num_gpus, num_models)
    assert all(len(set(row)) == min(num_gpus, max_workers) for row in rows)


@pytest.mark.parametrize(
    ("visible", "found"),
    [(None, ["GPU-aaa", "GPU-bbb"]), ("1, 0", ["1", "0"]), ("1,-1,0", ["1"]), ("", [])],
)
def test_finds_the_visible_gpus(two_gpus, monkeypatch, visible, found):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert find_gpus() == found


def test_a_cpu_build_of_torch_has_no_gpus(two_gpus, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "2.13.0+cpu")
    assert find_gpus() == []
