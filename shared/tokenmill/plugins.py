"""Logits processors that the operator installs: all that their authors need, without torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tokenmill.catalog import ModelCard
from tokenmill.errors import StartupError

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

__all__ = [
    "ENTRY_POINT_GROUP",
    "Arguments",
    "ModelCard",
    "Plugin",
    "Processor",
    "Row",
    "load_plugins",
]

ENTRY_POINT_GROUP = "tokenmill.logits_processors"


class Arguments(BaseModel):
    """The base of a plugin's argument schema. Validators find the model in `context["card"]`."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


ArgumentsT = TypeVar("ArgumentsT", bound=Arguments)


@dataclass(frozen=True, slots=True)
class Row(Generic[ArgumentsT]):
    """All that a processor may depend on, which is what lets another worker take a job over."""

    arguments: ArgumentsT
    token_ids: "npt.NDArray[np.int32]"
    """The prompt, then the output so far. Read-only."""
    num_prompt_tokens: int


class Processor(Protocol):
    def __call__(self, logits: Any, rows: Sequence[Row[Any]]) -> None:
        """Changes the torch tensor `logits[i]` in place for `rows[i]`, perhaps twice for a row."""
        ...


@dataclass(frozen=True, slots=True)
class Plugin:
    arguments: type[Arguments]
    processor: str
    """`module:attribute` of a callable from a ModelCard to a processor. Only workers import it."""

    def parse(self, arguments: dict[str, Any], card: ModelCard) -> Arguments:
        """Raises ValueError with the cause."""
        try:
            # As JSON, where strict mode reads an array as a tuple and a key as a number.
            text = json.dumps(arguments)
            return self.arguments.model_validate_json(text, context={"card": card})
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            cause = first["msg"].removeprefix("Value error, ")
            raise ValueError(f"{place}: {cause}" if place else cause) from error

    def check(self, arguments: dict[str, Any], card: ModelCard) -> dict[str, Any]:
        """A request's arguments with their defaults, as JSON. Raises ValueError with the cause."""
        return self.parse(arguments, card).model_dump(mode="json", by_alias=True)


def load_plugins(names: Sequence[str]) -> dict[str, Plugin]:
    """The plugins that the operator named, in that order, by the name that requests use.

    That is an entry point's name, or the last part of `module:attribute`.
    """
    plugins: dict[str, Plugin] = {}
    for name in names:
        plugin = _load(name)
        public_name = name.rpartition(":")[2]
        if plugins.setdefault(public_name, plugin) is not plugin:
            raise StartupError(f"two logits processors are named {public_name!r}")
    return plugins


def _load(name: str) -> Plugin:
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if ":" not in name and name not in installed.names:
        known = ", ".join(sorted(installed.names)) or "none"
        raise StartupError(f"unknown logits processor {name!r} (installed: {known})")
    try:
        plugin = resolve_name(name) if ":" in name else installed[name].load()
    except Exception as error:
        raise StartupError(f"logits processor {name!r} cannot be loaded: {error!r}") from error
    if not isinstance(plugin, Plugin):
        raise StartupError(f"logits processor {name!r} is not a tokenmill.plugins.Plugin")
    return plugin
