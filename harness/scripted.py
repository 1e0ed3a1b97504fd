"""A model that replaces only the forward pass, and that a prompt can direct.

Directives are plain text anywhere in a prompt. Of several, the last one holds.
"""

from __future__ import annotations

import os
import re
import threading
import time
import zlib
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

if TYPE_CHECKING:  # the client libraries' tests write scripts, in an environment without tokenmill
    from tokenmill.catalog import ModelCard
    from tokenmill_worker.kernels.batch import Batch

CRASH = "~[crash]"
"""The process exits at once."""
HANG = "~[hang]"
"""The forward pass never returns."""
RAISE = "~[raise]"
"""The forward pass raises."""
NAN = "~[nan]"
"""This sequence's logits are NaN."""

CRASH_EXIT_CODE = 70

_DIRECTIVE = re.compile(rb"~\[(crash|hang|raise|nan|ids|text)(?::([0-9a-f,]*))?\]")
_REPLY_START = b"<|im_start|>assistant\n"
_MARKED = 1 << 31  # on a cached token that may begin a directive

_PALETTE = [
    *(f" {word}" for word in ["the", "a", "of", "and", "to", "in", "is", "it", "was", "on"]),
    *(f" {word}" for word in ["apple", "garden", "river", "stone", "mill", "red", "old", "runs"]),
    *["s", "ing", "ed", "true", "false", "0", "1", "7", ".", ",", ":", '"', "}", "]", "\n"],
    *["é", "雪", "鱻", "🦊"],
]
# A logit_bias of 100 lifts any ordinary token above a script's.
_SCRIPTED_LOGIT, _FLOOR_LOGIT, _EOS_LOGIT = 50.0, -30.0, -45.0


def script(ids: Iterable[int]) -> str:
    """Makes the model emit just these ids, and then EOS.

    A model cannot see where its prompt ends: it goes on from the longest start of the script that
    ends the context. So outside chat, a prompt must not end with the script's first token.
    """
    return f"~[ids:{','.join(map(str, ids))}]"


def script_text(text: str) -> str:
    """Makes the model emit just this text, and then EOS."""
    return f"~[text:{text.encode().hex()}]"


class ScriptedModel:
    """Caches token ids in place of keys and values, and reads them back through the block tables.

    Without a directive, its logits are a hash of the whole context, spread over a few dozen tokens.
    """

    def __init__(
        self,
        card: ModelCard,
        *,
        num_blocks: int = 4096,
        block_size: int = 16,
        step_seconds: float = 0.0,
        weights: int = 0,
    ) -> None:
        """Models with different `weights` give different logits."""
        self.num_blocks = num_blocks
        self.block_size = block_size
        self._step_seconds = step_seconds
        self._tokenizer = card.tokenizer
        self._eos_ids = sorted(card.eos_token_ids)
        eos = card.tokenizer.token_id(card.tokenizer_config.get("eos_token") or "")
        self._eos = self._eos_ids[0] if eos is None else eos
        self._cache = np.zeros((num_blocks, block_size), np.uint32)
        self._logits = np.empty((0, card.vocab_size), np.float32)
        palette = {token_id for text in _PALETTE for token_id in self._encode(text)}
        self._palette = np.array(sorted(palette - card.tokenizer.special_ids - card.eos_token_ids))
        noise = np.random.RandomState(weights).standard_normal((2, 1024, len(self._palette)))
        self._noise = noise.astype(np.float32)

    def forward(self, batch: Batch) -> torch.Tensor:
        if self._step_seconds:
            time.sleep(self._step_seconds)
        owners = np.repeat(np.arange(len(batch.block_tables)), np.diff(batch.query_starts))
        self._write(batch, owners)
        contexts = self._cache[batch.block_tables].reshape(len(batch.block_tables), -1)
        marked = (contexts.max(axis=1) >= _MARKED).tolist()
        row_owners = owners[batch.logit_rows].tolist()
        lengths = (batch.positions[batch.logit_rows] + 1).tolist()
        rows = [contexts[owner, :length] for owner, length in zip(row_owners, lengths, strict=True)]
        logits = self._hashed_logits(rows)
        for row, owner in enumerate(row_owners):
            if marked[owner] and rows[row].max() >= _MARKED:
                self._obey((rows[row] & (_MARKED - 1)).tolist(), logits[row])
        return torch.from_numpy(logits)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _write(self, batch: Batch, owners: NDArray[np.int64]) -> None:
        token_bytes = self._tokenizer.token_bytes
        entries = [
            token_id | _MARKED if b"~" in token_bytes(token_id) else token_id
            for token_id in batch.token_ids.tolist()
        ]
        blocks = batch.block_tables[owners, batch.positions // self.block_size]
        self._cache[blocks, batch.positions % self.block_size] = entries

    def _hashed_logits(self, contexts: list[NDArray[np.uint32]]) -> NDArray[np.float32]:
        if len(contexts) > len(self._logits):
            self._logits = np.empty((len(contexts), self._logits.shape[1]), np.float32)
        logits = self._logits[: len(contexts)]
        hashes = np.array([zlib.crc32(context.data) for context in contexts], np.int64)
        logits.fill(_FLOOR_LOGIT)
        logits[:, self._eos_ids] = _EOS_LOGIT
        logits[:, self._palette] = self._noise[0, hashes % 1024] + self._noise[1, hashes >> 22]
        return logits

    def _obey(self, context: list[int], logits: NDArray[np.float32]) -> None:
        pieces = [self._tokenizer.token_bytes(token_id) for token_id in context]
        text = b"".join(pieces)
        if not (directives := list(_DIRECTIVE.finditer(text))):
            return
        directive = directives[-1]
        name, argument = directive[1].decode(), (directive[2] or b"").decode()
        if name == "crash":
            os._exit(CRASH_EXIT_CODE)
        elif name == "hang":
            threading.Event().wait()
        elif name == "raise":
            raise RuntimeError("the prompt told the model to raise")
        elif name == "nan":
            logits.fill(np.nan)
        else:
            reply = text.rfind(_REPLY_START, directive.end())
            prompt_end = directive.end() if reply < 0 else reply + len(_REPLY_START)
            tail = context[bisect_left(list(accumulate(map(len, pieces))), prompt_end) + 1 :]
            logits[_next_in([*self._parse(name, argument), self._eos], tail)] = _SCRIPTED_LOGIT

    def _parse(self, name: str, argument: str) -> list[int]:
        if name == "text":
            return self._encode(bytes.fromhex(argument).decode())
        return [int(token_id) for token_id in argument.split(",") if token_id]


def _next_in(ids: list[int], tail: list[int]) -> int:
    """The token after the longest start of `ids` that ends `tail`."""
    for done in range(min(len(ids) - 1, len(tail)), 0, -1):
        if tail[-1] == ids[done - 1] and tail[-done:] == ids[:done]:
            return ids[done]
    return ids[0]
