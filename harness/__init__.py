"""Real stores, front ends and workers for the tests and the benchmarks to run against."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
