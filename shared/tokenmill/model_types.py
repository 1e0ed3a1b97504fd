"""What transformers knows about each `model_type`, for processes that do not import it.

`python -m tools.model_types` writes model_types.json from transformers' own classes.
"""

import json
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any, Literal, TypeAlias

Kind: TypeAlias = Literal["causal", "encoder", "encoder-decoder", "recurrent", "sparse", "other"]
"""`recurrent` and `sparse` keep more than keys and values. `other` continues no text by itself."""


@dataclass(frozen=True, slots=True)
class ModelType:
    kind: Kind = "causal"
    """With the type's default config."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """For the fields that tokenmill reads."""
    text_type: str | None = None
    """Of the text model inside a multimodal one."""
    takes_any_text_type: bool = False
    """If not, the `model_type` that its text config states is ignored."""
    inherits_tying: bool = False
    """Its embeddings are also tied if only its text config says so."""


@dataclass(frozen=True, slots=True)
class Table:
    transformers_version: str
    types: dict[str, ModelType]
    other_types: list[str]
    """Those that are no part of any language model."""


@cache
def read_table() -> Table:
    content = json.loads(files("tokenmill").joinpath("model_types.json").read_bytes())
    types = {name: ModelType(**each) for name, each in content["types"].items()}
    return Table(content["transformers_version"], types, content["other_types"])


def model_type_of(config: dict[str, Any]) -> ModelType | None:
    """None if transformers does not know the config's `model_type`."""
    table, name = read_table(), str(config.get("model_type"))
    return ModelType("other") if name in table.other_types else table.types.get(name)
