"""Lays a step's chunks out as the arrays that a model takes."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tokenmill_worker.kernels.batch import Batch, Tables
from tokenmill_worker.scheduling.sequence import Chunk


def pack(chunks: Sequence[Chunk]) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    query_starts = [0]
    logit_rows: list[int] = []
    for chunk in chunks:
        token_ids += chunk.sequence.token_ids[chunk.start : chunk.end]
        token_ids += chunk.drafts
        positions += range(chunk.start, chunk.end + len(chunk.drafts))
        query_starts.append(len(token_ids))
        logit_rows += range(len(token_ids) - chunk.num_logit_rows, len(token_ids))
    is_short = [chunk.sequence.is_short for chunk in chunks]
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        query_starts=np.array(query_starts, np.int32),
        block_tables=_join([chunk.sequence.blocks for chunk in chunks]),
        logit_rows=np.array(logit_rows, np.int32),
        is_short=np.array(is_short) if any(is_short) else None,
    )


def _join(tables: "list[array[int]]") -> Tables:
    starts = np.fromiter(accumulate(map(len, tables), initial=0), np.int32, len(tables) + 1)
    return Tables(np.frombuffer(bytearray().join(tables), np.int32), starts)
