"""Accepts a draft only when it equals the draw at its position, so the output never changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tokenmill_worker.sampling.interface import Draw, Outcome

Owner = TypeVar("Owner")


@dataclass(slots=True)
class Trial(Generic[Owner]):
    """One sequence's run of logit rows: one for its last token, then one for each draft."""

    owner: Owner
    row: int
    """The row to draw from next."""
    drafts: tuple[int, ...]
    num_accepted: int = 0


def verify(
    trials: Sequence[Trial[Owner]],
    draws: Sequence[Outcome],
    take: Callable[[Owner, Outcome], bool],
) -> list[Trial[Owner]]:
    """Does one round: hands each draw to `take`, which says whether its sequence goes on.

    Returns the trials whose next row has thereby proved valid. Only real draws ever reach a
    sequence, so penalties, grammars and stop strings have nothing to roll back.
    """
    confirmed = []
    for trial, draw in zip(trials, draws, strict=True):
        goes_on = take(trial.owner, draw)
        if (
            trial.num_accepted < len(trial.drafts)
            and isinstance(draw, Draw)
            and draw.token_id == trial.drafts[trial.num_accepted]
        ):
            trial.num_accepted += 1
            trial.row += 1
            if goes_on:
                confirmed.append(trial)
    return confirmed
