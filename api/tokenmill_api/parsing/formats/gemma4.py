"""Gemma 4."""

from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.markup.bare_json import BareJsonArguments
from tokenmill_api.parsing.markup.parts import NAME, Series
from tokenmill_api.parsing.syntax import CallFormat, ThoughtTags

GEMMA4 = Format(
    name="gemma4",
    sign=r"<\|tool_call>",
    thought=ThoughtTags("<|channel>thought", "<channel|>"),
    calls=CallFormat(opener="<|tool_call>", closer="<tool_call|>"),
    call=Series("call:", NAME, BareJsonArguments(quote='<|"|>')),
)
