"""A load generator for any OpenAI-compatible server. Start from `load.run_benchmark`."""
