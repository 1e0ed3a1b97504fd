"""One round of feeding a batch: what it has found and done, and when the next is due."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tokenmill.broker.producer import EndedJob
from tokenmill_api.batches.scratch import Result
from tokenmill_api.jobs.pools import Pool
from tokenmill_api.jobs.replies import Reply
from tokenmill_api.ledger.ledger import Checkpoint, Row
from tokenmill_api.ledger.records import Batch, BatchStatus

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_TOKEN_FIGURES = ("input_tokens", "cached_tokens", "output_tokens")


@dataclass(slots=True)
class Round:
    batch: Batch
    before: Checkpoint
    now_ms: int
    window: dict[int, Row]
    next_row: int
    next_offset: int
    ended: list[tuple[Row, Pool, EndedJob]] = field(default_factory=list)
    missing: list[Row] = field(default_factory=list)
    """In the window with no job: the last round was cut short, a queue was full, or the job
    was stranded."""
    harvested: list[Row] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    usage: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """By pool: the tokens of the rows that succeeded."""
    num_run: Counter[str] = field(default_factory=Counter)
    """By pool: the rows whose jobs have given a result or an error."""
    new_jobs: list[Reply] = field(default_factory=list)
    has_more: bool = False
    """There is work for another round at once."""

    @property
    def is_stopping(self) -> bool:
        is_overdue = self.now_ms >= self.batch.expires_at * 1000
        return is_overdue or self.batch.status is BatchStatus.CANCELLING

    @property
    def figures(self) -> dict[str, list[int]]:
        """For each pool, what the round adds to the tenant's usage."""
        return {
            pool: [count, *(self.usage[pool][name] for name in _TOKEN_FIGURES)]
            for pool, count in self.num_run.items()
        }

    def settle(self, row: Row, result: Result | None) -> None:
        del self.window[row.number]
        self.harvested.append(row)
        if result:
            self.results.append(result)


def pause_after(this: Round) -> float:
    """Until a quarter of the rows in the queues should have ended, at the latest rate."""
    if this.has_more or not this.window:
        return 0
    if not this.before.window:
        return _SHORTEST_PAUSE
    seconds = (this.now_ms - this.before.committed_ms) / 1000
    seconds *= len(this.window) / (4 * len(this.harvested)) if this.harvested else 0.5
    return min(max(seconds, _SHORTEST_PAUSE), _LONGEST_PAUSE)
