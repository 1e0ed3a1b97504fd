"""Bias, bans and penalties touch few tokens, so a slot lists them and no pass reads the rest."""

import math
from collections.abc import Iterable, Mapping, Set

import numpy as np

from tokenmill_worker.kernels import sampling as layout
from tokenmill_worker.kernels.sampling import ENTRY_WORDS, FIRST_ENTRY, NONE, SlotTable


class Entries:
    """Keeps the entries of one slot up to date, by writing only those that change."""

    def __init__(
        self, table: SlotTable, slot: int, bias: Mapping[int, float], prompt: Iterable[int]
    ) -> None:
        """`prompt` holds the tokens that count as repeated from the start."""
        self._table = table
        self._slot = slot
        self._bias = bias
        self._counts = dict.fromkeys(prompt, 0)
        self._banned: Set[int] = frozenset()
        self._places = {token: place for place, token in enumerate({**self._counts, **bias})}
        if self._places:
            self._write(0, list(self._places))
            table.write(slot, layout.NUM_ENTRIES, [len(self._places)])

    def __len__(self) -> int:
        return len(self._places)

    def count(self, token_id: int) -> None:
        """Notes one more use of a token in the output."""
        self._counts[token_id] = self._counts.get(token_id, 0) + 1
        self._refresh(token_id)

    def ban(self, token_ids: Set[int]) -> None:
        """Bans these tokens in place of those of the last call."""
        changed, self._banned = token_ids ^ self._banned, token_ids
        for token_id in changed:
            self._refresh(token_id)

    def _refresh(self, token_id: int) -> None:
        if token_id not in self._places:
            self._places[token_id] = len(self._places)
            self._table.write(self._slot, layout.NUM_ENTRIES, [len(self._places)])
        self._write(self._places[token_id], [token_id])

    def _write(self, place: int, token_ids: list[int]) -> None:
        entries = np.empty((len(token_ids), ENTRY_WORDS), np.int32)
        entries[:, layout.ENTRY_TOKEN] = token_ids
        entries[:, layout.ENTRY_COUNT] = [self._counts.get(token, NONE) for token in token_ids]
        entries.view(np.float32)[:, layout.ENTRY_BIAS] = [
            -math.inf if token in self._banned else self._bias.get(token, 0.0)
            for token in token_ids
        ]
        self._table.write(self._slot, FIRST_ENTRY + place * ENTRY_WORDS, entries.ravel())
