"""Gemma 4."""

from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.markup.bare_json import BareJsonArguments
from tokenmill_api.parsing.markup.parts import NAME, Series
from tokenmill_api.parsing.syntax import CallFormat, ThoughtTags


class _Gemma4(Format):
    def open_turn(self, prompt: str) -> str:
        """After results, the template closes a turn that had text too, and opens no other."""
        return f"{prompt}<|turn>model\n" if prompt.endswith("<turn|>\n") else prompt


GEMMA4 = _Gemma4(
    name="gemma4",
    sign=r"<\|tool_call>",
    thought=ThoughtTags("<|channel>thought", "<channel|>"),
    calls=CallFormat(opener="<|tool_call>", closer="<tool_call|>"),
    call=Series("call:", NAME, BareJsonArguments(quote='<|"|>')),
)
