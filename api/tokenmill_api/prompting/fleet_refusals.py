"""What no worker of a model can honour, so that such a request is refused before it is queued."""

import time
from collections.abc import Iterable, Mapping, Sequence

from tokenmill.engines import param_in, refusals_of
from tokenmill.errors import RequestError


class FleetRefusals:
    """Any thread may call `check`."""

    def __init__(self, engine: str = "builtin", memory_seconds: float = 0.0) -> None:
        """With no worker, one of `engine` is expected. One that has gone counts for a while."""
        self._expected = refusals_of(engine)
        self._memory_seconds = memory_seconds
        self._seen_at: dict[tuple[tuple[str, str], ...], float] = {}
        self._kinds: Sequence[Mapping[str, str]] = [self._expected]

    def observe(self, refusals: Iterable[Mapping[str, str]]) -> None:
        """Takes those of each live worker."""
        now = time.monotonic()
        recent = {kind: at for kind, at in self._seen_at.items() if now - at < self._memory_seconds}
        self._seen_at = recent | {tuple(each.items()): now for each in refusals}
        self._kinds = [dict(kind) for kind in self._seen_at] or [self._expected]

    def check(self, uses: Sequence[str]) -> None:
        """Raises RequestError unless one worker can honour all of these."""
        refused = [[kind[use] for use in uses if use in kind] for kind in self._kinds]
        if all(refused):
            message = min(refused, key=len)[0]
            raise RequestError(message, param=param_in(message), code="unsupported_parameter")
