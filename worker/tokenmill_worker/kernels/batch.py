"""The input of one forward pass."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Indices: TypeAlias = npt.NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Batch:
    """The new tokens of some sequences, laid end to end. Any mix of long and short runs is valid.

    Position `p` of sequence `s` lives in the KV cache at offset `p % block_size` of block
    `block_tables[s, p // block_size]`. Every position before a sequence's first new token is
    already there. All arrays are C-contiguous.
    """

    token_ids: Indices  # [tokens]
    positions: Indices  # [tokens], consecutive within a sequence
    query_starts: Indices  # [sequences + 1]: sequence s owns tokens query_starts[s : s + 2]
    block_tables: Indices  # [sequences, longest table], padded with 0
    logit_rows: Indices  # [rows], ascending and possibly empty: the tokens whose logits are wanted
