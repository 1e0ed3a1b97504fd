"""Compares tuned kernels with their torch twins, on the device that will run them."""
