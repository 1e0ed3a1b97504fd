"""Whether a store, or one pool of a cluster, is away."""

import logging
import math
import time

logger = logging.getLogger("tokenmill.broker.store")

_SETTLING_SECONDS = 3.0


class Outages:
    def __init__(self, name: str) -> None:
        self._name = name
        self._last_failure = -math.inf
        self._is_away = self._has_answered = False

    @property
    def is_settled(self) -> bool:
        return not self._is_away and time.monotonic() - self._last_failure > _SETTLING_SECONDS

    def on_failure(self, cause: str) -> None:
        if self._has_answered and not self._is_away:
            logger.warning("Redis at %s is away: %s", self._name, cause)
        self._is_away, self._last_failure = True, time.monotonic()

    def on_answer(self) -> None:
        if self._is_away:
            logger.info("Redis at %s is back", self._name)
            self._last_failure = time.monotonic()
        self._is_away, self._has_answered = False, True
