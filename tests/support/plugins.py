"""Logits processors for tests, named as `tests.support.plugins:boost`. Imports no torch."""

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


boost = Plugin(BoostArguments, f"{__name__}:create_boost")
faulty = Plugin(FaultArguments, f"{__name__}:create_faulty")
unstartable = Plugin(Arguments, f"{__name__}:missing")
