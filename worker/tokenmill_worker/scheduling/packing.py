"""Lays a step's chunks out as the arrays that a model takes."""

from array import array
from collections.abc import Sequence

import numpy as np

from tokenmill_worker.kernels.batch import Batch, Indices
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
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        query_starts=np.array(query_starts, np.int32),
        block_tables=_pad([chunk.sequence.blocks for chunk in chunks]),
        logit_rows=np.array(logit_rows, np.int32),
    )


def _pad(tables: "list[array[int]]") -> Indices:
    # Appending whole arrays copies memory, several times faster than assigning numpy's rows.
    width = max(map(len, tables))
    zeros = array("i", [0]) * width
    padded = array("i")
    for table in tables:
        padded += table
        padded += zeros[len(table) :]
    return np.frombuffer(padded, np.int32).reshape(len(tables), width)
