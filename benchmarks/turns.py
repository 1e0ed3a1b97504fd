"""Measuring in turns, so that a machine whose speed drifts treats every contender alike."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

Figures: TypeAlias = dict[str, float]


def in_turns(
    contenders: Mapping[str, Callable[[], Figures]], rounds: int = 3
) -> dict[str, Figures]:
    """The median of each contender's figures. Who goes first alternates."""
    samples: dict[str, list[Figures]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            samples[name].append(contenders[name]())
    return {
        name: {key: statistics.median(each[key] for each in taken) for key in taken[0]}
        for name, taken in samples.items()
    }


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [headings, ["---"] * len(headings), *([_cell(each) for each in row] for row in rows)]
    print("\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n", flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return (
            f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
        )
    return f"{value:,}" if isinstance(value, int) else str(value)
