"""The arguments of the DRY ("don't repeat yourself") plugin. Its torch code is in the worker."""

from typing import Annotated

from pydantic import Field

from tokenmill.plugins import Arguments, Plugin

LONGEST_MATCH = 64
"""A longer repeat is penalised as one of this length."""


class DryArguments(Arguments):
    """A token that extends a repeat of n tokens loses `multiplier * base ** (n - allowed)`."""

    multiplier: float = Field(0.8, ge=0, le=100)
    base: float = Field(1.75, ge=1, le=10)
    allowed_length: int = Field(2, ge=1, le=LONGEST_MATCH)
    window: int = Field(0, ge=0)
    """How many of the latest tokens are searched. 0 is all, the prompt's too."""
    sequence_breakers: tuple[Annotated[str, Field(min_length=1, max_length=32)], ...] = Field(
        ("\n", ":", '"', "*"), max_length=32
    )
    """A token whose text holds one of these is never part of a repeat."""


dry = Plugin(arguments=DryArguments, processor="tokenmill_worker.sampling.dry:DryProcessor")
