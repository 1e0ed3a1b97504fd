"""Decides which tokens run in each step, and where their keys and values live. Integers only."""
