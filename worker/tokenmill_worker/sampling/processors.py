"""Runs the operator's logits processors, and keeps the fault of one from rows that are innocent.

`tokenmill.plugins` needs pydantic, so it is imported only where the operator has named a plugin.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tokenmill.catalog import ModelCard
from tokenmill.errors import StartupError
from tokenmill_worker.sampling.interface import RowFailure
from tokenmill_worker.sampling.rows import copy_rows, write_finite_rows

if TYPE_CHECKING:
    from tokenmill.plugins import Arguments, Plugin, Processor, Row

logger = logging.getLogger(__name__)


class History:
    """The arguments and tokens of a choice that uses processors."""

    def __init__(
        self, arguments: Mapping[str, Arguments | Callable[[], Arguments]], prompt: Sequence[int]
    ) -> None:
        """A function is called at first use: validators are a plugin's code, and may be slow."""
        self.arguments = dict(arguments)
        self._tokens = np.array(prompt, np.int32)
        self._length = self._num_prompt_tokens = len(prompt)

    def append(self, token_id: int) -> None:
        if self._length == len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, self._length + 1))
        self._tokens[self._length] = token_id
        self._length += 1

    def row(self, name: str) -> Row[Any]:
        from tokenmill.plugins import Row

        if callable(arguments := self.arguments[name]):
            arguments = self.arguments[name] = arguments()
        tokens = self._tokens[: self._length]
        tokens.flags.writeable = False
        return Row(arguments, tokens, self._num_prompt_tokens)


class Processors:
    def __init__(self, card: ModelCard, names: Sequence[str]) -> None:
        self._card = card
        self._plugins = _load(names) if names else {}
        self.names = tuple(self._plugins)
        self._processors = {
            name: _create(name, plugin, card) for name, plugin in self._plugins.items()
        }

    def open(
        self, requested: dict[str, dict[str, Any]], prompt: Sequence[int]
    ) -> History | RowFailure:
        arguments = {}
        for name, given in requested.items():
            if name not in self._plugins:
                message = f"this worker was not started with the logits processor {name!r}"
                return RowFailure("processor_missing", message)
            arguments[name] = partial(self._plugins[name].parse, given, self._card)
        return History(arguments, prompt)

    def apply(self, logits: torch.Tensor, histories: dict[int, History]) -> dict[int, RowFailure]:
        """Runs each processor on its rows. Both mappings are keyed by the row of `logits`."""
        failures: dict[int, RowFailure] = {}
        for name in self._processors:
            users = {
                row: history
                for row, history in histories.items()
                if name in history.arguments and row not in failures
            }
            if users:
                failures |= self._apply_or_narrow(name, logits, users)
        return failures

    def _apply_or_narrow(
        self, name: str, logits: torch.Tensor, users: dict[int, History]
    ) -> dict[int, RowFailure]:
        rows = list(users)
        after = copy_rows(logits, rows)
        try:
            self._processors[name](after, [history.row(name) for history in users.values()])
            # A processor can neither lift a ban nor hide the model's NaN.
            write_finite_rows(logits, rows, after)
        except Exception as error:
            if len(rows) == 1:
                logger.exception("logits processor %r failed", name)
                return {rows[0]: _failure(name, error)}
        else:
            return {}
        failures: dict[int, RowFailure] = {}
        for row, history in users.items():
            failures |= self._apply_or_narrow(name, logits, {row: history})
        return failures


def _load(names: Sequence[str]) -> dict[str, Plugin]:
    from tokenmill.plugins import load_plugins

    return load_plugins(names)


def _create(name: str, plugin: Plugin, card: ModelCard) -> Processor:
    try:
        processor: Processor = resolve_name(plugin.processor)(card)
    except Exception as error:
        raise StartupError(f"logits processor {name!r} cannot start: {error!r}") from error
    return processor


def _failure(name: str, error: Exception) -> RowFailure:
    cause = f"{type(error).__name__}: {error}"
    return RowFailure("processor_failed", f"the logits processor {name!r} failed: {cause}")
