"""Which shard of its model a new job goes to.

The turns of a conversation have to meet in one shard, since that has the notes which lead to their
worker. So a job goes by the hash of its shortest prefix that is not common, as a system prompt is.
"""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import count
from random import randrange

from tokenmill.broker.prefixes import Prefix

_COMMON_USES, _WINDOW_SECONDS = 16, 5.0
"""A prefix is common if this front end has seen it so often, in this window and the one before."""


class ShardRouter:
    def __init__(self) -> None:
        self._uses = Counter[str]()
        self._earlier_uses = Counter[str]()
        self._window_began = time.monotonic()
        self._turns = count(randrange(2**16))

    def choose(
        self, shards: Sequence[str], prefixes: Sequence[Prefix], away: Collection[str] = ()
    ) -> str:
        """Jobs with no prefix of their own, or whose shard is away, take the shards in turn."""
        if len(shards) == 1:
            return shards[0]
        if (now := time.monotonic()) - self._window_began > _WINDOW_SECONDS:
            self._earlier_uses, self._uses, self._window_began = self._uses, Counter(), now
        digests = [prefix.digest for prefix in prefixes]
        self._uses.update(digests)
        own = next(filter(self._is_rare, digests), None)
        if own and (shard := shards[int(own, 16) % len(shards)]) not in away:
            return shard
        usable = [shard for shard in shards if shard not in away] or shards
        return usable[next(self._turns) % len(usable)]

    def _is_rare(self, digest: str) -> bool:
        return self._uses[digest] + self._earlier_uses[digest] <= _COMMON_USES
