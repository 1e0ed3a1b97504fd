"""What embedding and reranking ask of an adapter. Token ids go in, and raw vectors come out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenmill.catalog import ModelCard
from tokenmill.framing import Frame
from tokenmill_worker.attached.client import EngineClient, EngineError

Vector: TypeAlias = npt.NDArray[np.float32]


class TypedIds(NamedTuple):
    token_ids: list[int]
    second_start: int
    """Where the tokens of type 1 begin. With none, it is their number."""


class PoolingAdapter(ABC):
    """It works beside the engine's `Adapter`, on the same client. Its methods raise EngineError."""

    context_flags: ClassVar[str]
    """The engine's flags that limit the length of an input."""

    def __init__(self, client: EngineClient, card: ModelCard) -> None:
        assert card.pooler
        self.pooler = card.pooler
        self.frame = Frame.of(card)
        self._client = client
        self._tokenizer = card.tokenizer

    def join(self, first: list[int], second: list[int]) -> TypedIds:
        token_ids = self.frame.around(first, second)
        return TypedIds(token_ids, self.frame.second_start(first) or len(token_ids))

    async def pool(self, inputs: Sequence[TypedIds]) -> list[Vector]:
        """One for each, before it is normalised. A score is one logit, before its activation."""
        vectors = await self._pool(inputs)
        if len(vectors) != len(inputs):
            raise EngineError(f"it answered {len(vectors)} of {len(inputs)} inputs")
        if widths := {len(each) for each in vectors} - {self.pooler.width}:
            width = self.pooler.width
            raise EngineError(f"it gives {widths.pop()} values, and the model has {width}")
        return vectors

    @abstractmethod
    async def check_task(self) -> None:
        """Raises if it was started for another task, and `pool` would not show that."""

    @abstractmethod
    async def _pool(self, inputs: Sequence[TypedIds]) -> list[Vector]: ...
