"""Brings a model up on its device, and sizes its KV cache."""
