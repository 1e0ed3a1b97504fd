"""Memory for weights and caches, and pointers into it for kernels."""

import mmap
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


class Arena:
    """Hands out zeroed arrays one after another, on huge pages where the system has them.

    A step reads every weight once, which on small pages is a TLB miss every 4 KiB. A page takes
    no memory until it is written, and a slab is freed with the last of its arrays.
    """

    def __init__(self) -> None:
        self._free: npt.NDArray[np.uint8] = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = _map(max(size, _SLAB))
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken.view(dtype).reshape(shape)


def _map(size: int) -> npt.NDArray[np.uint8]:
    try:
        pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"the system refused {size / 2**30:.1f} GiB of memory") from error
    with suppress(AttributeError, OSError):  # not Linux, or built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    content = np.frombuffer(pages, np.uint8)
    return content[-content.ctypes.data % _HUGE_PAGE :]


@intrinsic
def advance(typing: Any, pointer: Any, count: Any) -> Any:
    """The pointer that lies `count` elements on."""
    signature = pointer(pointer, types.int64)
    return signature, lambda _, builder, __, values: builder.gep(values[0], [values[1]])
