"""Times work on a device, and measures the most that the device can do."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch


class Meter:
    def __init__(
        self, device: torch.device, dtype: torch.dtype, matrix_size: int = 8192, repeats: int = 20
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._repeats = repeats
        source = torch.ones(8 * matrix_size**2, device=device)
        copy = partial(torch.empty_like(source).copy_, source)
        self.bandwidth = source.nbytes * max(1 / self.time(source.sum), 2 / self.time(copy))
        """In bytes a second: the better of a read and a copy."""
        matrix = torch.randn((matrix_size, matrix_size), device=device, dtype=dtype)
        self.matrix_rate = 2 * matrix_size**3 / self.time(lambda: matrix @ matrix.T)
        """In operations a second."""

    def time(self, run: Callable[[], object], repeats: int | None = None) -> float:
        """The median of the seconds until the device is done, after one run to warm up."""
        times = []
        for _ in range(1 + (repeats or self._repeats)):
            started = time.perf_counter()
            run()
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - started)
        return statistics.median(times[1:])
