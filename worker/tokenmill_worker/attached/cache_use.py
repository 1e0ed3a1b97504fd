"""How much of the engine's KV cache the jobs hold, worked out from their tokens.

The engine's own figure is a second old, and includes the work of its other clients.
"""

from collections import Counter
from collections.abc import Sequence

from tokenmill.events import Event, Finished, Token
from tokenmill.jobs import Job

_BLOCK = 256  # a multiple of every engine's usual block, so sharing is never overstated


class CacheUse:
    def __init__(self, shares_prefixes: bool) -> None:
        self.num_tokens = 0
        self._shares_prefixes = shares_prefixes
        self._holders: Counter[int] = Counter()
        self._blocks: dict[str, list[int]] = {}
        self._lengths: dict[str, Counter[int | None]] = {}  # by choice, and None for the prompt

    def add(self, job: Job, log: Sequence[Event]) -> None:
        prompt, link = max(job.prompts, key=len), hash(job.cache_scope)
        ends = range(_BLOCK, len(prompt) + 1, _BLOCK) if self._shares_prefixes else ()
        blocks = [link := hash((link, *prompt[end - _BLOCK : end])) for end in ends]
        self.num_tokens += len(prompt) - _BLOCK * sum(each in self._holders for each in blocks)
        self._holders.update(blocks)
        self._blocks[job.id], self._lengths[job.id] = blocks, Counter({None: len(prompt)})
        for event in log:
            self.count(job.id, event)

    def count(self, job_id: str, event: Event) -> None:
        if type(event) is Token:
            self._lengths[job_id][event.choice] += 1
            self.num_tokens += 1
        elif type(event) is Finished:
            self.num_tokens -= self._lengths[job_id].pop(event.choice, 0)

    def remove(self, job_id: str) -> None:
        self.num_tokens -= self._lengths.pop(job_id).total()
        for block in self._blocks.pop(job_id):
            self._holders[block] -= 1
            if self._holders[block]:
                self.num_tokens += _BLOCK
            else:
                del self._holders[block]
