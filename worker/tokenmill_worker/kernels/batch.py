"""The input of one forward pass."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
import numpy.typing as npt

Indices: TypeAlias = npt.NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Tables:
    """Block tables laid end to end, so that one long sequence does not lengthen the others'."""

    blocks: Indices
    starts: Indices  # [sequences + 1]: sequence s owns blocks starts[s : s + 2]

    @classmethod
    def of_rows(cls, rows: Indices) -> Self:
        return cls(rows.ravel(), np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1])

    def padded(self) -> Indices:
        lengths = self.starts[1:] - self.starts[:-1]
        rows = np.zeros((len(lengths), lengths.max(initial=0)), np.int32)
        rows[np.arange(rows.shape[1]) < lengths[:, None]] = self.blocks
        return rows


@dataclass(frozen=True, slots=True, init=False)
class Batch:
    """The new tokens of some sequences, laid end to end. Any mix of long and short runs is valid.

    Position `p` of sequence `s` lives in the KV cache at offset `p % block_size` of block
    `block_tables[s, p // block_size]`. Every position before a sequence's first new token is
    already there. All arrays are C-contiguous.

    A batch is given its tables in either form, and offers both. They are padded only when someone
    asks, since 256 tables as long as that of a 128,000-token sequence take 8 MB.
    """

    token_ids: Indices  # [tokens]
    positions: Indices  # [tokens], consecutive within a sequence
    query_starts: Indices  # [sequences + 1]: sequence s owns tokens query_starts[s : s + 2]
    block_tables: Indices  # [sequences, longest table], padded with 0
    logit_rows: Indices  # [rows], ascending and possibly empty: the tokens whose logits are wanted
    tables: Tables = field(init=False)
    is_short: npt.NDArray[np.bool_] | None
    """[sequences]: those that take LongRoPE's short frequencies, by default none.

    A sequence's cached keys and values hold only for as long as its mark stays the same.
    """

    def __init__(
        self,
        token_ids: Indices,
        positions: Indices,
        query_starts: Indices,
        block_tables: Indices | Tables,
        logit_rows: Indices,
        is_short: npt.NDArray[np.bool_] | None = None,
    ) -> None:
        keep = partial(object.__setattr__, self)
        keep("token_ids", token_ids)
        keep("positions", positions)
        keep("query_starts", query_starts)
        keep("logit_rows", logit_rows)
        keep("is_short", is_short)
        if not isinstance(block_tables, Tables):
            keep("block_tables", block_tables)
            block_tables = Tables.of_rows(block_tables)
        keep("tables", block_tables)

    if not TYPE_CHECKING:  # or a misspelt field would pass the type check

        def __getattr__(self, name: str) -> Indices:
            """Python calls this for a slot that is still empty."""
            if name == "block_tables":
                object.__setattr__(self, name, self.tables.padded())
            return object.__getattribute__(self, name)
