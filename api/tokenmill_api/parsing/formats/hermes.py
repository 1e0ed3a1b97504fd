"""Hermes, Qwen2.5, Qwen3, Granite 4 and SmolLM3. It also serves a model that has no format."""

from tokenmill_api.parsing import syntax
from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.markup.json_parts import JsonCall
from tokenmill_api.parsing.markup.parts import Series

HERMES = Format(
    name="hermes",
    sign="<tool_call>",
    calls=syntax.HERMES,
    call=Series("\n", JsonCall(), "\n"),
    between="\n",
)
