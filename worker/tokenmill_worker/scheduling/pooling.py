"""The jobs of an engine that pools: which inputs run next, and the events that their vectors give.

An input is one prompt of a job. It is read whole in one pass, and leaves nothing behind.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from tokenmill.catalog import ModelCard
from tokenmill.events import Ended, Event, Pooled
from tokenmill.jobs import Job, Status
from tokenmill.params import PoolingParams
from tokenmill_worker.interface import Capacity, EngineStats

# Enough that a claim is back before they are done, and few enough to leave jobs to other workers.
_STEPS_HELD = 16
_MOST_STEPS_PASSED_OVER = 8
_LEAST_NORM = 1e-12


@dataclass(slots=True, eq=False)
class HeldJob:
    job: Job
    params: PoolingParams
    priority: int
    num_unfinished: int = 0
    waiting: deque["Input"] = field(default_factory=deque)


@dataclass(frozen=True, slots=True, eq=False)
class Input:
    owner: HeldJob
    index: int
    token_ids: list[int]

    @property
    def second_start(self) -> int:
        starts = self.owner.params.second_starts
        return starts[self.index] if starts else len(self.token_ids)

    @property
    def first_pooled(self) -> int:
        return min(self.owner.params.skipped_tokens, len(self.token_ids) - 1)


class PoolingJobs:
    """Used from one thread."""

    def __init__(self, card: ModelCard, *, max_inputs: int, max_step_tokens: int) -> None:
        assert card.pooler
        tokens = max(_STEPS_HELD * max_step_tokens, 2 * card.context_length)
        self.capacity = Capacity(max_inputs, tokens, card.context_length, ())
        self.stats = EngineStats()
        self._pooler = card.pooler
        self._vocab_size = card.vocab_size
        self._max_step_tokens = max_step_tokens
        self._jobs: dict[str, HeldJob] = {}  # the one that has waited longest for a turn first
        self._steps_passed_over = 0
        self._events: list[tuple[str, Event]] = []

    def add(self, job: Job, log: Sequence[Event], priority: int) -> None:
        """It goes on with the inputs whose vectors the log lacks."""
        self.abort(job.id)
        if log and isinstance(log[-1], Ended):
            return
        held = self._jobs[job.id] = HeldJob(job, job.pooling or PoolingParams(), priority)
        logged = {event.choice for event in log if isinstance(event, Pooled)}
        inputs = [Input(held, i, ids) for i, ids in enumerate(job.prompts) if i not in logged]
        held.waiting += sorted(inputs, key=lambda each: len(each.token_ids))
        held.num_unfinished = len(inputs)
        if ending := self._why_not_runnable(inputs):
            self.end(held, ending)
        elif not inputs:
            self.end(held, Ended(Status.COMPLETED))

    def abort(self, job_id: str) -> None:
        if self._jobs.pop(job_id, None) or self._events:
            self._events = [entry for entry in self._events if entry[0] != job_id]

    def holds(self, held: HeldJob) -> bool:
        return self._jobs.get(held.job.id) is held

    def take(self) -> list[Input]:
        """The inputs of a step: one from each job of the most urgent lane in turn, while they fit.

        Every so often all lanes take turns instead, so that none starves.
        """
        turns = self._next_turns()
        inputs: list[Input] = []
        room = self._max_step_tokens
        while turns and len(inputs) < self.capacity.sequences:
            held = turns.popleft()
            if (room := room - len(held.waiting[0].token_ids)) < 0 and inputs:
                break
            inputs.append(held.waiting.popleft())
            self._jobs[held.job.id] = self._jobs.pop(held.job.id)
            if held.waiting:
                turns.append(held)
        self.stats.running_sequences = len(inputs)
        self.stats.waiting_sequences = sum(len(held.waiting) for held in self._jobs.values())
        return inputs

    def finish(self, inputs: Sequence[Input], vectors: Iterable[npt.NDArray[np.float32]]) -> None:
        """Takes whole vectors, which may or may not be normalised yet."""
        for each, vector in zip(inputs, vectors, strict=True):
            if not self.holds(held := each.owner):
                continue
            if not np.isfinite(vector).all():
                message = f"the model gave NaN or infinity for input {each.index}"
                self.end(held, Ended(Status.FAILED, "invalid_logits", message))
                continue
            self._events.append((held.job.id, Pooled(each.index, self._pack(vector, held.params))))
            self.stats.prompt_tokens += len(each.token_ids)
            held.num_unfinished -= 1
            if not held.num_unfinished:
                self.end(held, Ended(Status.COMPLETED))

    def end(self, held: HeldJob, ending: Ended) -> None:
        if self.holds(held):
            del self._jobs[held.job.id]
            self._events.append((held.job.id, ending))

    def take_events(self) -> list[tuple[str, Event]]:
        events, self._events = self._events, []
        return events

    def _next_turns(self) -> deque[HeldJob]:
        ready = [held for held in self._jobs.values() if held.waiting]
        priority = min((held.priority for held in ready), default=0)
        urgent = [held for held in ready if held.priority == priority]
        self._steps_passed_over = self._steps_passed_over + 1 if len(urgent) < len(ready) else 0
        if self._steps_passed_over <= _MOST_STEPS_PASSED_OVER:
            return deque(urgent)
        self._steps_passed_over = 0
        return deque(ready)

    def _pack(self, vector: npt.NDArray[np.float32], params: PoolingParams) -> bytes:
        vector = vector[: params.dimensions]
        if self._pooler.normalizes:
            vector = vector / max(float(np.linalg.norm(vector)), _LEAST_NORM)
        return vector.astype("<f4").tobytes()

    def _why_not_runnable(self, inputs: list[Input]) -> Ended | None:
        """The front end checks this too, but an id out of range would break a GPU for all jobs."""
        limit = self.capacity.max_model_len
        for each in inputs:
            if (length := len(token_ids := each.token_ids)) > limit:
                message = f"input {each.index} has {length} tokens, and the context holds {limit}"
                return Ended(Status.FAILED, "context_length_exceeded", message)
            if not (token_ids and 0 <= min(token_ids) <= max(token_ids) < self._vocab_size):
                message = f"input {each.index} is empty, or holds an impossible token id"
                return Ended(Status.FAILED, "invalid_prompt", message)
        return None


def group_by_length(
    inputs: Iterable[Input], most_padding: int, parts: int = 1
) -> list[list[Input]]:
    """Passes in which padding every input to the longest adds at most this many tokens.

    To run in `parts`, a pass is also closed where it comes nearest to its share of the tokens.
    """
    in_order = sorted(inputs, key=lambda each: -len(each.token_ids))
    share = sum(len(each.token_ids) for each in in_order) / parts
    groups: list[list[Input]] = []
    tokens = padding = longest = 0
    for each in in_order:
        length = len(each.token_ids)
        padding += longest - length
        has_share = len(groups) < parts and tokens + length / 2 > share
        if not groups or padding > most_padding or has_share:
            groups.append([])
            tokens, padding, longest = 0, 0, length
        groups[-1].append(each)
        tokens += length
    return groups
