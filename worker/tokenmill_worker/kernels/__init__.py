"""Kernel sets: `reference` (torch), `cpu` (Numba) and `gpu` (Triton)."""
