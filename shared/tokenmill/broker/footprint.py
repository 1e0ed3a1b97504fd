"""How much of a worker's KV cache a job is expected to take."""

from dataclasses import dataclass
from typing import Self

from tokenmill.jobs import Job

# Most requests allow far more output than they use, so only this much is set aside ahead.
_RESERVED_OUTPUT_TOKENS = 128


@dataclass(frozen=True, slots=True)
class Footprint:
    least_tokens: int
    """For its largest choice alone."""
    most_tokens: int
    """For all of its choices at once."""
    growth_tokens: int
    """How far a choice may outgrow what is set aside for it."""

    @classmethod
    def of(cls, job: Job) -> Self:
        output = min(job.params.max_tokens, _RESERVED_OUTPUT_TOKENS)
        lengths = [len(prompt) for prompt in job.prompts]
        most = sum(lengths) + job.num_choices * output
        return cls(max(lengths) + output, most, job.params.max_tokens - output)
