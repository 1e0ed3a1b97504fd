"""Continuous batching: fills each step's budget of tokens, most urgent work first."""

import sys
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tokenmill_worker.scheduling.blocks import BlockPool
from tokenmill_worker.scheduling.sequence import Chunk, Group, Sequence

MAX_SCORED_TOKENS = 128
"""In one step. Each costs a row of logits as wide as the vocabulary."""

_PATIENCE_STEPS = 8
# Fewer streams get as long a step as this many: a shorter one is mostly spent reading the weights.
_FEWEST_STREAMS = 8


class _WouldPreemptError(Exception):
    pass


@dataclass(slots=True)
class _Step:
    """The chunks chosen so far, and what is left of each budget."""

    tokens: int
    prefill_tokens: int
    may_preempt: bool
    scored_tokens: int = MAX_SCORED_TOKENS
    chunks: dict[Sequence, Chunk] = field(default_factory=dict)

    @property
    def can_prefill(self) -> bool:
        return min(self.tokens, self.prefill_tokens, self.scored_tokens) > 0


class Scheduler:
    """Within a priority, running decodes go first, then prefill in order of admission.

    A sequence is admitted with blocks for all the tokens that it has. It may take its place and its
    blocks from a less urgent sequence, or from a group of its own priority that has at least two
    more places than its own. The loser waits, and later recomputes what the cache no longer holds.
    """

    def __init__(
        self,
        pool: BlockPool,
        *,
        max_batch: int,
        max_step_tokens: int,
        short_context: int = 0,
        prompt_tokens_per_stream: int = 0,
    ) -> None:
        """With LongRoPE, a sequence that outgrows `short_context` is computed again, once."""
        self._pool = pool
        self._prompt_tokens_per_stream = prompt_tokens_per_stream
        self._short_context = short_context
        self.max_batch = min(max_batch, max_step_tokens)
        self._max_step_tokens = max_step_tokens
        # A step cannot be interrupted, so its length is what an urgent arrival has to wait. 64
        # tokens keep a CPU busy for half as long as a short prompt does; a device that is given
        # far longer steps needs more than that to be busy at all.
        self._max_background_tokens = max(64, max_step_tokens // 8)
        self._running: list[Sequence] = []  # by priority, then admission
        self._queue: list[Group] = []  # those with waiting sequences, by `_queue_order`
        self._passed_over: Counter[int] = Counter()  # steps of more urgent prefill, by priority
        self.num_preemptions = 0

    @property
    def num_running(self) -> int:
        return len(self._running)

    def add(self, sequence: Sequence) -> None:
        """The caller removes a sequence that has more tokens than the whole pool can hold."""
        with self._requeued(sequence.group):
            sequence.group.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Frees whatever the sequence holds, if anything."""
        with self._requeued(sequence.group):
            if sequence.running:
                self._stop(sequence)
            elif sequence in sequence.group.waiting:
                sequence.group.waiting.remove(sequence)

    def room_for_drafts(self, sequence: Sequence) -> int:
        """The logits after a short sequence's drafts must still be those of a short sequence."""
        return self._short_context - len(sequence.token_ids) if sequence.is_short else sys.maxsize

    def schedule(self) -> list[Chunk]:
        """The next step. Whoever computes a chunk soundly then commits it to the pool."""
        return self._schedule(may_preempt=True)

    def schedule_without_preempting(self) -> list[Chunk]:
        """The same, or nothing if that takes a preemption. Sequences keep any room they gained."""
        passed_over = self._passed_over.copy()
        try:
            return self._schedule(may_preempt=False)
        except _WouldPreemptError:
            self._passed_over = passed_over
            return []

    def _schedule(self, may_preempt: bool) -> list[Chunk]:
        step = _Step(self._max_step_tokens, self._max_step_tokens, may_preempt)
        groups = (*(sequence.group for sequence in self._running), *self._queue)
        priorities = sorted({group.priority for group in groups})
        # Prefill that keeps giving way gets a step of its own now and then, or it would starve.
        starved = next((p for p in priorities if self._passed_over[p] >= _PATIENCE_STEPS), None)
        is_taken, beside_streams = False, self._prefill_beside_streams()
        for priority in priorities:
            usual = self._max_background_tokens if priority else step.tokens
            step.prefill_tokens = min(usual, beside_streams)
            if is_taken or starved not in (None, priority):
                step.prefill_tokens = 0  # less urgent prefill would delay that first token
            self._passed_over[priority] += is_taken
            allowance = step.prefill_tokens
            self._continue_running(step, priority)
            self._admit_waiting(step, priority, may_overtake=priority == starved)
            if step.prefill_tokens < allowance or priority == starved:
                is_taken, self._passed_over[priority] = True, 0
        if starved is not None and not step.chunks:
            return self._schedule(may_preempt)
        return list(step.chunks.values())

    def _prefill_beside_streams(self) -> int:
        """A stream's next token waits for all the prefill in its step, so that is kept short.

        The limit counts the streams to come too. Were it fixed, a crowd's prompts would be read
        more slowly than its replies end, and the batch would never fill.
        """
        streams = [each for each in self._running if not each.group.priority]
        is_flowing = any(len(each.token_ids) - each.num_computed_tokens == 1 for each in streams)
        if not (self._prompt_tokens_per_stream and is_flowing):
            return sys.maxsize
        count = len(streams) + sum(len(each.waiting) for each in self._queue if not each.priority)
        return self._prompt_tokens_per_stream * max(min(count, self.max_batch), _FEWEST_STREAMS)

    def _continue_running(self, step: _Step, priority: int) -> None:
        block_size = self._pool.block_size
        prefilling = []
        for sequence in [each for each in self._running if each.group.priority == priority]:
            length = len(sequence.token_ids)
            if sequence.is_short and length > self._short_context and sequence.running:
                self._preempt(step, sequence)
            elif length - sequence.num_computed_tokens > 1:
                prefilling.append(sequence)
            elif length > sequence.num_computed_tokens and step.tokens > 0:
                if length > len(sequence.blocks) * block_size:
                    self._grow(step, sequence)
                if sequence.running:
                    step.chunks[sequence] = Chunk(sequence, length - 1, length)
                    step.tokens -= 1
        for sequence in prefilling:
            if sequence.running and step.can_prefill:
                _take_prefill(step, sequence)

    def _grow(self, step: _Step, sequence: Sequence) -> None:
        while sequence.running and not self._pool.grow(sequence, len(sequence.token_ids)):
            self._preempt(step, self._weakest())

    def _admit_waiting(self, step: _Step, priority: int, may_overtake: bool) -> None:
        while self._queue and step.can_prefill:
            first = bisect_left(self._queue, priority, key=lambda each: each.priority)
            group = self._queue[min(first, len(self._queue) - 1) if may_overtake else 0]
            if group.priority != priority:
                return
            sequence = group.waiting[0]
            while not self._try_start(sequence):
                if not self._running or not _displaces(group, (victim := self._weakest()).group):
                    return  # nothing overtakes it, or a long prompt would never find room
                self._preempt(step, victim)
            _take_prefill(step, sequence)

    def _try_start(self, sequence: Sequence) -> bool:
        if sequence.is_short != (is_short := len(sequence.token_ids) <= self._short_context):
            sequence.is_short = is_short
            sequence.block_hashes.clear()
        # The cache holds no logits, so it cannot stand in for a position whose logits are wanted.
        scored = sequence.num_scored_tokens
        reusable = len(sequence.token_ids) - 1 if scored is None else scored
        if len(self._running) >= self.max_batch or not self._pool.attach(sequence, reusable):
            return False
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        with self._requeued(sequence.group):
            sequence.group.waiting.popleft()
            sequence.group.num_running += 1
        sequence.running = True
        insort(self._running, sequence, key=lambda each: each.group.priority)
        return True

    def _weakest(self) -> Sequence:
        """The newest sequence of the largest group of the least urgent priority."""
        return max(
            reversed(self._running), key=lambda each: (each.group.priority, each.group.num_running)
        )

    def _preempt(self, step: _Step, sequence: Sequence) -> None:
        if not step.may_preempt:
            raise _WouldPreemptError
        if chunk := step.chunks.pop(sequence, None):
            step.tokens += chunk.end - chunk.start
        with self._requeued(sequence.group):
            self._stop(sequence)
            sequence.group.waiting.appendleft(sequence)
        self.num_preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._pool.release(sequence)
        sequence.running = False
        sequence.group.num_running -= 1

    @contextmanager
    def _requeued(self, group: Group) -> Iterator[None]:
        """Keeps the queue in order across a change to a group."""
        if group.waiting:
            del self._queue[bisect_left(self._queue, _queue_order(group), key=_queue_order)]
        yield
        if group.waiting:
            insort(self._queue, group, key=_queue_order)


def _queue_order(group: Group) -> tuple[int, int, int]:
    return group.priority, group.num_running, group.arrival


def _displaces(group: Group, other: Group) -> bool:
    return (group.priority, group.num_running + 1) < (other.priority, other.num_running)


def _take_prefill(step: _Step, sequence: Sequence) -> None:
    start = sequence.num_computed_tokens
    end = min(len(sequence.token_ids), start + min(step.tokens, step.prefill_tokens))
    num_logit_rows = 1  # also before the last chunk: this row shows whether the blocks hold NaN
    if sequence.num_scored_tokens is not None:
        end = min(end, sequence.num_scored_tokens + step.scored_tokens)
        num_logit_rows = max(1, end - sequence.num_scored_tokens)
        step.scored_tokens -= num_logit_rows
    step.chunks[sequence] = Chunk(sequence, start, end, num_logit_rows)
    step.tokens -= end - start
    step.prefill_tokens -= end - start
