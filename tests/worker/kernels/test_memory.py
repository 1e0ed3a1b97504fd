import ctypes
import mmap
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tokenmill_worker.kernels.cpu.forward import CpuKernels
from tokenmill_worker.kernels.cpu.memory import Arena
from tokenmill_worker.kernels.interface import Geometry


def test_threads_get_arrays_of_their_own_which_outlast_the_arena():
    def filled(number):
        array = arena.zeros((number * 997,), np.int32)
        assert not array.any()
        array[:] = number
        return array

    arena = Arena()
    with ThreadPoolExecutor(4) as threads:
        arrays = list(threads.map(filled, range(1, 100)))
    arena = None
    assert all((array == number).all() for number, array in enumerate(arrays, start=1))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's huge pages")
def test_the_rest_of_the_last_huge_page_goes_back_with_the_arena():
    arena = Arena()
    array = arena.zeros((mmap.PAGESIZE + 1,), np.uint8)
    array[:] = 7
    del arena
    is_resident = (ctypes.c_ubyte * 8)()
    size = ctypes.c_size_t(len(is_resident) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(array.ctypes.data), size, is_resident) == 0
    assert list(is_resident) == [1, 1, 0, 0, 0, 0, 0, 0]
    assert (array == 7).all()


def test_few_layers_reach_a_new_huge_page_with_the_same_block():
    kernels = CpuKernels(
        Geometry(9, 3, 64, 1e-5, (), 1.0), threads=1, int8=False, max_step_tokens=1
    )
    crossings = Counter()
    for cache in [kernels.new_cache(640) for _ in range(30)]:
        assert len(cache) == 640
        pages = (cache.ctypes.data + cache.strides[0] * np.arange(1, 641) - 1) // 2**21
        crossings.update(np.flatnonzero(np.diff(pages)).tolist())
    assert max(crossings.values()) <= 5
