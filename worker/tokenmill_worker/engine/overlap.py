"""Keeps a device busy between steps, by launching each pass before the last one is detokenised.

    device  | pass N                     | pass N+1                              |
    host      ... plan N+1, wait, draw N | launch N+1, detokenise N, plan N+2 ...

So a row that stops at token N is in pass N+1 too. It is not drawn from, and its blocks may be given
away at once: the device runs passes in order, and the row writes to no block that is cached.
A row whose draw N is deferred is in pass N+1 likewise, with a token that is later written over.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tokenmill_worker.engine.choices import Choice
from tokenmill_worker.engine.passes import Forward, Results, Work
from tokenmill_worker.kernels.batch import Batch
from tokenmill_worker.sampling.interface import Draw
from tokenmill_worker.scheduling.packing import pack
from tokenmill_worker.scheduling.scheduler import Scheduler
from tokenmill_worker.scheduling.sequence import Chunk, Sequence

_PLACEHOLDER = -1


@dataclass(frozen=True, slots=True)
class _Flight:
    """A pass that has been launched and not yet drawn from."""

    work: list[Work]
    logits: torch.Tensor


@dataclass(frozen=True, slots=True)
class _Plan:
    """A packed pass that lacks only the tokens which the pass in flight will draw."""

    work: list[Work]
    batch: Batch
    gaps: dict[Choice, tuple[Chunk, int]]
    """The chunk that lacks each of those tokens, and where in the batch it belongs."""

    def fill(self, results: Results) -> Batch:
        token_ids = self.batch.token_ids
        for trial, draw in zip(results.trials, results.draws, strict=True):
            if gap := self.gaps.get(trial.owner):
                chunk, place = gap
                chunk.is_void = not isinstance(draw, Draw)
                token_ids[place] = draw.token_id if isinstance(draw, Draw) else 0
        return self.batch


class Overlap:
    """Runs passes that have no drafts, for a model whose `forward` returns without waiting."""

    def __init__(
        self, forward: Forward, scheduler: Scheduler, choices: Mapping[Sequence, Choice]
    ) -> None:
        self._forward = forward
        self._scheduler = scheduler
        self._choices = choices
        self._flight: _Flight | None = None

    def work_in_flight(self) -> list[Work]:
        """What is still wanted of the pass on the device. If anything is, it must be run next."""
        work = self._flight.work if self._flight else []
        wanted = [(choice, chunk) for choice, chunk in work if not (choice.closed or chunk.is_void)]
        if not wanted:
            self._flight = None
        return wanted

    def run(self, work: list[Work]) -> Iterable[Results]:
        """Like `Forward.run`, but the next pass may already have overwritten the logits."""
        flight = self._flight or self._launch(work, pack([chunk for _, chunk in work]))
        self._flight = None
        if flight:
            plan = self._plan_after(work)
            if results := self._forward.collect(flight.work, flight.logits):
                if plan:
                    self._flight = self._launch(plan.work, plan.fill(results))
                return [results]
        # The fault may be that of a row which has closed since, so nobody is blamed for it yet.
        return self._forward.run(work)

    def _launch(self, work: list[Work], batch: Batch) -> _Flight | None:
        logits = self._forward.launch(batch)
        return None if logits is None else _Flight(work, logits)

    def _plan_after(self, work: list[Work]) -> _Plan | None:
        """None if there is nothing to run, or if the next step has to wait for this one."""
        if any(choice.prompt_logprobs is not None for choice, _ in work):
            return None
        with _as_if_done(work):
            if not (chunks := self._scheduler.schedule_without_preempting()):
                return None
            batch = pack(chunks)
        planned = [(self._choices[chunk.sequence], chunk) for chunk in chunks]
        gaps = {
            choice: (chunk, start)
            for (choice, chunk), start in zip(planned, batch.query_starts.tolist(), strict=False)
            if chunk.end > len(chunk.sequence.token_ids)
        }
        return _Plan(planned, batch, gaps)


@contextmanager
def _as_if_done(work: list[Work]) -> Iterator[None]:
    """Shows the scheduler each chunk computed, and a placeholder for each token that may go on.

    Blocks are hashed only when a sequence is admitted or committed. Neither happens to these in the
    meantime, as long as none is preempted, so no placeholder reaches the prefix cache.
    """
    growing = [
        chunk.sequence
        for choice, chunk in work
        if chunk.end == len(chunk.sequence.token_ids) and choice.output.num_tokens_left > 1
    ]
    for sequence in growing:
        sequence.token_ids.append(_PLACEHOLDER)
    for _, chunk in work:
        chunk.sequence.num_computed_tokens = chunk.end
    try:
        yield
    finally:
        for sequence in growing:
            sequence.token_ids.pop()
        for _, chunk in work:
            chunk.sequence.num_computed_tokens = chunk.start
