"""Logits processors for tests, named as `tests.support.plugins:boost`. Imports no torch."""

import time
from pathlib import Path

from pydantic import ValidationInfo, field_validator

from tokenmill.plugins import Arguments, Plugin


class BoostArguments(Arguments):
    token_id: int
    amount: float = 100.0

    @field_validator("token_id")
    @classmethod
    def in_vocabulary(cls, token_id, info: ValidationInfo):
        if not 0 <= token_id < info.context["card"].vocab_size:
            raise ValueError("is not in the vocabulary")
        return token_id


class FaultArguments(Arguments):
    after: int | None = 0
    """Output tokens before the fault. Null never fails."""
    nan: bool = False


class CostlyArguments(Arguments):
    after: int = 0
    """Output tokens before it becomes costly."""
    sleep: float = 0.0
    spin: float = 0.0
    gate: str | None = None
    """A call makes the file `<gate>.reached`, and returns once the file `gate` exists."""
    spins_at_gate: bool = False
    exits: bool = False
    validator_gate: str | None = None
    """Like `gate`, for the parsing of these arguments."""

    @field_validator("validator_gate")
    @classmethod
    def wait_at_gate(cls, gate):
        _take_time(cls.model_construct(gate=gate), None)
        return gate


def create_boost(card):
    def process(logits, rows):
        for values, row in zip(logits, rows, strict=True):
            values[row.arguments.token_id] = values.max() + row.arguments.amount

    return process


def create_faulty(card):
    """Favours token 7 in every row, and only then fails for those that ask."""

    def process(logits, rows):
        logits[:, 7] += 3
        for values, row in zip(logits, rows, strict=True):
            if len(row.token_ids) - row.num_prompt_tokens == row.arguments.after:
                if not row.arguments.nan:
                    raise RuntimeError("broken on purpose")
                values[5] = float("nan")

    return process


def create_costly(card):
    """Changes each row by its length alone, however long the arguments make it take."""

    def process(logits, rows):
        for values, row in zip(logits, rows, strict=True):
            values[len(row.token_ids) % 3 :: 3] += 2
            if len(row.token_ids) - row.num_prompt_tokens >= row.arguments.after:
                _take_time(row.arguments, values)

    return process


def _take_time(arguments, values):
    if arguments.exits:
        raise SystemExit
    if arguments.sleep:
        time.sleep(arguments.sleep)
    spun = time.thread_time() + arguments.spin
    while time.thread_time() < spun:
        pass
    if arguments.gate:
        Path(f"{arguments.gate}.reached").touch()
        while not Path(arguments.gate).exists():
            if arguments.spins_at_gate:
                values.sort()
            else:
                time.sleep(0.005)


costly = Plugin(CostlyArguments, f"{__name__}:create_costly")
boost = Plugin(BoostArguments, f"{__name__}:create_boost")
faulty = Plugin(FaultArguments, f"{__name__}:create_faulty")
unstartable = Plugin(Arguments, f"{__name__}:missing")
