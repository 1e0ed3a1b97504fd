"""The GPU path's speed on random weights: `make gpu-check`, or `python -m benchmarks.gpu`."""
