"""The sampler in Triton. `backend` launches the kernels, and describes them for compiling."""
