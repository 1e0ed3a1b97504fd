"""Memory for weights and caches, and pointers into it for kernels."""

import mmap
import threading
from contextlib import suppress
from typing import Annotated, Any, TypeAlias

import numpy as np
import numpy.typing as npt
from numba import types
from numba.extending import intrinsic

# In a kernel's arguments each of these is an array on the Python side and a pointer on the other.
Floats: TypeAlias = Annotated[Any, types.CPointer(types.float32)]
Integers: TypeAlias = Annotated[Any, types.CPointer(types.int32)]
Bytes: TypeAlias = Annotated[Any, types.CPointer(types.uint8)]

_HUGE_PAGE = 2 * 2**20
_SLAB = 64 * _HUGE_PAGE
_CACHE_LINE = 64


class Arena(threading.local):
    """Hands out zeroed arrays one after another, on huge pages where the system has them.

    A step reads every weight once, which on small pages is a TLB miss every 4 KiB. A page takes
    no memory until it is written, and a slab is unmapped with the last of its arrays. Each thread
    has slabs of its own, so that two never wait for the same page to be cleared.
    """

    def __init__(self) -> None:
        self._slab: _Slab | None = None

    def zeros(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if self._slab is None or size > len(self._slab.free):
            self._slab = _Slab(_map(max(size, _SLAB) + _HUGE_PAGE))
        return self._slab.take(size).view(dtype).reshape(shape)


class _Slab:
    def __init__(self, pages: mmap.mmap) -> None:
        self._pages = pages
        content = np.frombuffer(pages, np.uint8)
        self.free = content[-content.ctypes.data % _HUGE_PAGE :]

    def take(self, size: int) -> npt.NDArray[np.uint8]:
        taken, self.free = self.free[:size], self.free[size + -size % _CACHE_LINE :]
        return taken

    def __del__(self) -> None:
        """Gives back what nothing took, or the last array would hold a whole huge page."""
        start = len(self._pages) - len(self.free)
        start += -start % mmap.PAGESIZE
        with suppress(AttributeError, OSError, ValueError):  # no huge pages, or nothing is left
            self._pages.madvise(mmap.MADV_NOHUGEPAGE, start)
            self._pages.madvise(mmap.MADV_DONTNEED, start)


def _map(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"the system refused {size / 2**30:.1f} GiB of memory") from error
    with suppress(AttributeError, OSError):  # not Linux, or built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


@intrinsic
def advance(typing: Any, pointer: Any, count: Any) -> Any:
    """The pointer that lies `count` elements on."""
    signature = pointer(pointer, types.int64)
    return signature, lambda _, builder, __, values: builder.gep(values[0], [values[1]])
