import numpy as np
import pytest

from tokenmill_worker.kernels.cpu.jit import kernel
from tokenmill_worker.kernels.cpu.vectors import (
    LANES,
    exp,
    largest,
    load_some,
    maximum,
    splat,
    store_some,
    total,
)


@kernel
def exponentiate(powers, results, count):
    sums, best = splat(0.0), splat(-np.inf)
    for at in range(0, count, LANES):
        value = exp(load_some(powers, at, count - at, -np.inf))
        store_some(results, at, count - at, value)
        sums += value
        best = maximum(best, value)
    return total(sums), largest(best)


def test_exp_is_accurate_over_its_range():
    powers = np.linspace(-87, 88, 100_001, dtype=np.float32)
    results = np.empty_like(powers)
    exponentiate(powers, results, len(powers))
    np.testing.assert_allclose(results, np.exp(powers.astype(np.float64)), rtol=2e-7)


def test_exp_at_the_edges():
    powers = np.array([0, -88, -np.inf, np.nan], np.float32)
    results = np.empty_like(powers)
    exponentiate(powers, results, len(powers))
    np.testing.assert_array_equal(results, [1, 0, 0, np.nan])


@pytest.mark.parametrize("count", [1, LANES - 1, LANES, 2 * LANES + 3])
def test_a_ragged_end_is_neither_read_nor_written(count):
    powers = np.random.default_rng(count).normal(size=4 * LANES).astype(np.float32)
    powers[count:] = 50
    results = np.full_like(powers, -1)
    summed, best = exponentiate(powers, results, count)
    assert summed == pytest.approx(np.exp(powers[:count]).sum(), rel=1e-6)
    assert best == results[:count].max()
    assert (results[count:] == -1).all()
