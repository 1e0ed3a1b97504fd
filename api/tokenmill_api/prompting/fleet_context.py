"""The context that a model's workers can really serve, which may be less than the model's own."""

import math
import time


class FleetContext:
    """Any thread may read it."""

    def __init__(self, model_length: int, memory_seconds: float = 0.0) -> None:
        """For `memory_seconds` after the largest worker has gone, it is expected back."""
        self.length = model_length
        """As it was when the fleet last had a worker."""
        self.is_live = False
        """Whether it has one now. If not, the next may be of any size."""
        self._model_length = model_length
        self._memory_seconds = memory_seconds
        self._seen_at = -math.inf

    @property
    def limit(self) -> int:
        """What a prompt is held to."""
        return self.length if self.is_live else self._model_length

    def observe(self, largest: int | None) -> None:
        """Takes the context of the largest live worker, if there is any."""
        now = time.monotonic()
        is_remembered = now - self._seen_at < self._memory_seconds
        if largest is None:
            self.is_live = is_remembered
            return
        largest = min(largest, self._model_length)
        if largest >= self.length or not is_remembered:
            self.length, self._seen_at = largest, now
        self.is_live = True
