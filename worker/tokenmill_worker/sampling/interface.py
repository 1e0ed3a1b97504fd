"""What the engine asks of a sampler."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch

from tokenmill.events import Logprobs
from tokenmill.params import SamplingParams


@dataclass(frozen=True, slots=True)
class Draw:
    token_id: int
    logprobs: Logprobs | None


@dataclass(frozen=True, slots=True)
class RowFailure:
    """One row has no result. Its job fails with this cause, and the other rows go on."""

    code: str
    message: str


@dataclass(frozen=True, slots=True)
class Deferred:
    """The row's grammar or plugins are still at work. Draw again once its slot is ready."""

    logits: torch.Tensor
    """A copy of the row, as the model gave it."""
    call: Future[None]
    """The work that it waits for."""


Outcome: TypeAlias = Draw | RowFailure | Deferred


class Slot(Protocol):
    """The sampling state of one choice: a pure function of its parameters and its tokens."""

    @property
    def ready(self) -> bool:
        """False while a grammar compiles, and until then only `close` may be called.

        False again after a deferred draw, for as long as another would be deferred too.
        """
        ...

    def advance(self, token_id: int) -> None:
        """Records the next output token, drawn or replayed. A fault shows at the next draw."""
        ...

    def close(self) -> None: ...


class Sampler(Protocol):
    """It may also have `open_deferrable`, like `open` for slots whose draws can be `Deferred`."""

    def open(self, params: SamplingParams, choice: int, prompt: Sequence[int]) -> Slot:
        """Never blocks or raises: a fault shows at the first draw."""
        ...

    def sample(
        self, logits: torch.Tensor, rows: Sequence[int], slots: Sequence[Slot]
    ) -> list[Outcome]:
        """Draws the next token of `slots[i]` from `logits[rows[i]]`, without advancing it.

        May overwrite those rows of `logits`, and leaves the others alone.
        """
        ...

    def score(
        self, logits: torch.Tensor, token_ids: Sequence[int], num_alternatives: int
    ) -> list[Logprobs] | RowFailure:
        """The raw logprobs of `token_ids[i]` under `logits[i]`."""
        ...
