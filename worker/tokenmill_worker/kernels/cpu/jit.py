"""Numba's decorators with this package's options: no GIL, no fast math, and a cache on disk."""

import hashlib
import inspect
import re
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba

from tokenmill_worker.kernels.cpu.processor import FORM

_SIBLING_IMPORT = re.compile(rf"^from {re.escape(__package__ or '')}\.(\w+) import", re.MULTILINE)


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python or another kernel may call. It neither raises nor holds the GIL."""
    return _cached(partial(numba.njit, nogil=True, error_model="numpy"), function)


def inline(function: Callable[..., Any]) -> Any:
    """A small function for kernels alone to call. It may take and return vectors."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return numba.njit(error_model="numpy", **options)(function)


def callback(signature: Any, function: Callable[..., Any]) -> Any:
    """Compiles a function now, for kernels to call through its `address`."""
    return _cached(partial(numba.cfunc, signature, error_model="numpy"), function)


def _cached(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    # Numba notices a change only in the function's own file. The name is part of the cache key,
    # so a digest in it keeps an upgrade from running stale code out of an imported file.
    # Variants get a name each too: processes that add to one index at once can mix up its entries.
    digest = _sources_digest(Path(inspect.getfile(function)))
    variant = zlib.crc32(repr([cell.cell_contents for cell in function.__closure__ or ()]).encode())
    function.__qualname__ = f"{function.__name__}_{FORM.name}_{variant:x}_{digest}"
    try:
        return decorator(cache=True)(function)
    except RuntimeError:  # no folder that could hold the cache is writable
        return decorator()(function)


@cache
def _sources_digest(path: Path) -> str:
    """Covers a file and the files of this package that it imports names from."""
    source = path.read_text(encoding="utf-8")
    imported = (Path(__file__).with_name(f"{name}.py") for name in _SIBLING_IMPORT.findall(source))
    digests = "".join(_sources_digest(other) for other in imported if other.is_file())
    return hashlib.sha256((source + digests).encode()).hexdigest()[:8]
