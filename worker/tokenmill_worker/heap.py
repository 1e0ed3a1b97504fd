"""Gives freed memory back to the system."""

import ctypes


def trim_heap() -> None:
    """glibc keeps what a start has freed: 130 MiB after parsing a large vocabulary.

    With another C library this does nothing.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
