"""A client's own labels on a job or a batch, within OpenAI's limits."""

from itertools import islice
from typing import Annotated

from pydantic import Field

_MOST_LABELS, _NAME_LENGTH, _VALUE_LENGTH = 16, 64, 512

Metadata = Annotated[
    dict[
        Annotated[str, Field(max_length=_NAME_LENGTH)],
        Annotated[str, Field(max_length=_VALUE_LENGTH)],
    ],
    Field(max_length=_MOST_LABELS),
]


def labels_in(metadata: object) -> dict[str, str]:
    """An endpoint's own `metadata` may hold anything, and a job keeps what fits."""
    pairs = islice(metadata.items(), _MOST_LABELS) if isinstance(metadata, dict) else ()
    return {
        name: value
        for name, value in pairs
        if isinstance(value, str) and len(name) <= _NAME_LENGTH and len(value) <= _VALUE_LENGTH
    }
