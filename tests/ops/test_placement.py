import importlib.metadata
import os
from collections import Counter

import pytest
from hypothesis import given, seed, settings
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


@given(st.integers(1, 8), st.integers(1, 4), st.integers(0, 8))
def test_a_fixed_number_of_workers_is_spread_evenly(num_gpus, num_models, num_workers):
    gpus = [str(gpu) for gpu in range(num_gpus)]
    rows = assign_gpus(gpus, num_models, num_workers)
    loads = [sum(row.count(gpu) for row in rows) for gpu in gpus]
    assert [len(row) for row in rows] == [num_workers] * num_models
    assert max(loads) - min(loads) <= 1
    assert all(len(set(row)) == min(num_gpus, num_workers) for row in rows)


@seed(19)
@settings(max_examples=300)
@given(st.integers(1, 16), st.integers(1, 5), st.integers(0, 4), st.integers(0, 8))
def test_a_range_uses_every_gpu_and_shares_only_for_its_minimum(num_gpus, num_models, fewest, span):
    most = fewest + span
    rows = assign_gpus([str(gpu) for gpu in range(num_gpus)], num_models, most, fewest)
    counts = [len(row) for row in rows]
    loads = Counter(gpu for row in rows for gpu in row)
    required = fewest or min(1, most)
    assert len(rows) == num_models
    assert required <= min(counts) <= max(counts) <= min(most, min(counts) + 1)
    assert len(loads) == min(num_gpus, num_models * most)
    if num_models * required <= num_gpus:
        assert set(loads.values()) <= {1}
    else:
        assert counts == [required] * num_models
        assert max(loads.values()) - min(loads.values()) <= 1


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
