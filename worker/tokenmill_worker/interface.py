"""What the worker's loop asks of an engine."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from tokenmill.events import Event
from tokenmill.jobs import Job


@dataclass(frozen=True, slots=True)
class Capacity:
    """What an engine can run, and how much of it at once."""

    sequences: int
    tokens: int
    context_length: int | None = None
    """A choice ends with `length` once it and its prompt have this many tokens."""
    plugins: tuple[str, ...] | None = None
    """The logits processors that it has, by the names that requests use. None does not say."""
    refusals: Mapping[str, str] = field(default_factory=dict, hash=False)
    """What it cannot honour, as `tokenmill.engines` names it."""

    @property
    def max_model_len(self) -> int:
        """The longest sequence that it can hold."""
        return min(self.tokens, self.context_length or self.tokens)


@dataclass(slots=True)
class EngineStats:
    """The first three and the last describe the last step. The others only ever rise."""

    running_sequences: int = 0
    waiting_sequences: int = 0
    kv_usage: float = 0.0
    steps: int = 0
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    logprob_rows: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    kernel_fallbacks: int = 0
    free_tokens: int | None = None
    """In the KV cache's free blocks, less what the jobs that have none yet need to start."""


class Engine(Protocol):
    """Used from one thread, though any thread may read `capacity` and `stats`."""

    @property
    def capacity(self) -> Capacity: ...

    @property
    def stats(self) -> EngineStats: ...

    def add(self, job: Job, log: Sequence[Event] = (), priority: int = 0) -> None:
        """Takes a job on from the end of its log. A lower priority runs first."""
        ...

    def abort(self, job_id: str) -> None:
        """Forgets a job, without an event. An unknown id is ignored."""
        ...

    def step(self) -> list[tuple[str, Event]]:
        """Does one forward pass, and returns the new events with their job ids, in log order.

        After its `Ended` a job is forgotten. An exception means that the engine is unusable.
        """
        ...


@runtime_checkable
class RemoteEngine(Engine, Protocol):
    """One that computes in another process. Its `step` only waits, briefly, for what that sends."""

    @property
    def lost(self) -> Future[str]:
        """Is given the cause once that process has died or hung. No token follows."""
        ...

    def interrupt(self) -> None:
        """Makes the step under way, or the next, return at once. Any thread may call it."""
        ...
