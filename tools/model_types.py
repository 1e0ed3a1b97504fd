"""Writes shared/tokenmill/model_types.json. Run it after an upgrade of transformers."""

import inspect
import json
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from tokenmill.model_config import CONTEXT_FIELDS
from tokenmill.model_types import Kind, ModelType, Table
from tokenmill_worker.loading.refusals import kind_of_layers

FILE = Path(__file__).parents[1] / "shared" / "tokenmill" / "model_types.json"
_CONFIGS: Any = transformers.CONFIG_MAPPING
_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_GENERATING = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES | _CAUSAL
_MASKED = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
_SEQ_TO_SEQ = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
_TIED = "tie_word_embeddings"
# Their default configs have no `layer_types` that would show it.
_RECURRENT = ("lfm2", "lfm2_moe", "rwkv", "xlstm")


def make_table() -> Table:
    types: dict[str, ModelType] = {}
    pending = [*_GENERATING, *_MASKED, *_SEQ_TO_SEQ]
    while pending:
        if (name := pending.pop()) not in types and name in _CONFIGS:
            types[name] = describe(name)
            pending += filter(None, [types[name].text_type])
    others = sorted(set(_CONFIGS.keys()) - set(types))
    return Table(transformers.__version__, dict(sorted(types.items())), others)


def describe(name: str) -> ModelType:
    config_class = _CONFIGS[name]
    if thinker := config_class.sub_configs_defaults.get("thinker_config"):
        return describe(thinker.model_type)
    fields = config_class.default_config_fields()
    text = config_class.sub_configs_defaults.get("text_config")
    if text is None:
        read = ("vocab_size", *CONTEXT_FIELDS, _TIED)
        defaults = {key: fields[key] for key in read if fields.get(key) is not None}
        return ModelType(_kind(name, fields), defaults)
    kind = _kind(name, fields)
    return ModelType(
        kind,
        {_TIED: bool(fields[_TIED])} if _TIED in fields else {},
        text.model_type,
        takes_any_text_type=text.config_class is transformers.AutoConfig,
        inherits_tying=kind == "causal" and _TIED in fields and _inherits_tying(config_class),
    )


def _inherits_tying(config_class: Any) -> bool:
    text = config_class().text_config.to_dict() | {_TIED: True}
    return bool(config_class(text_config=text, tie_word_embeddings=False).tie_word_embeddings)


def _kind(name: str, fields: dict[str, Any]) -> Kind:
    if fields.get("is_encoder_decoder") or "decoder" in _CONFIGS[name].sub_configs_defaults:
        return "encoder-decoder"
    if name in _MASKED:
        return "encoder"
    if name in _RECURRENT:
        return "recurrent"
    if name in _GENERATING and not _takes_a_cache(getattr(transformers, _GENERATING[name])):
        return "other"
    if "text_config" in _CONFIGS[name].sub_configs_defaults:
        return "causal" if name in _GENERATING else "other"
    if name in _GENERATING or name.endswith(("_text", "_text_model")):
        return kind_of_layers(getattr(_CONFIGS[name](), "layer_types", None) or [])
    return "other"


def _takes_a_cache(model_class: Any) -> bool:
    parameters = inspect.signature(model_class.forward).parameters
    return issubclass(model_class, transformers.GenerationMixin) and "cache" in parameters


def render(table: Table) -> str:
    """One line for each type, so that an upgrade's diff can be read."""
    usual, types = asdict(ModelType()), []
    for name, each in table.types.items():
        stated = {key: value for key, value in asdict(each).items() if value != usual[key]}
        types.append(f'"{name}": {json.dumps(stated)}')
    others = textwrap.fill(json.dumps(table.other_types), 100, break_on_hyphens=False)
    head = f'{{"transformers_version": "{table.transformers_version}", "types": {{\n'
    return head + ",\n".join(types) + f'\n}}, "other_types":\n{others}\n}}\n'


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()  # some default configs contradict themselves
    FILE.write_text(render(make_table()))
