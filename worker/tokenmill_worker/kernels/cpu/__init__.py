"""Numba kernels whose results do not depend on the batch or the thread count."""
