"""Benchmarks. Each compares things measured in turns, and prints a Markdown table."""
