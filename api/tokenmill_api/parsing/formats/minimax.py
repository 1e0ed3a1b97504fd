"""MiniMax M1, M2 and M3, which have a format each."""

from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.markup.elements import ElementArguments
from tokenmill_api.parsing.markup.json_parts import JsonCall
from tokenmill_api.parsing.markup.parts import NAME, Series
from tokenmill_api.parsing.markup.tagged import TaggedArguments
from tokenmill_api.parsing.syntax import CallFormat, ThoughtTags

_M2_ARGUMENTS = TaggedArguments(
    key_opener='\n<parameter name="',
    key_closer='">',
    value_closer="</parameter>",
    end="\n</invoke>\n",
)
_M3 = "]<]minimax[>["
"""Stands before every tag."""

MINIMAX_M1 = Format(
    name="minimax_m1",
    sign="(?s)<beginning_of_sentence>.*<tool_calls>",
    calls=CallFormat(opener="<tool_calls>", closer="</tool_calls>"),
    call=Series(JsonCall(), "\n"),
    is_section=True,
    opening="\n",
)
MINIMAX_M2 = Format(
    name="minimax_m2",
    sign="<minimax:tool_call>",
    calls=CallFormat(opener="<minimax:tool_call>", closer="</minimax:tool_call>"),
    call=Series('<invoke name="', NAME, '">', _M2_ARGUMENTS),
    is_section=True,
    opening="\n",
    has_leading_break=True,
)
MINIMAX_M3 = Format(
    name="minimax_m3",
    sign=r"\]<\]minimax\[>\[",
    thought=ThoughtTags("<mm:think>", "</mm:think>"),
    has_lone_closer=True,
    calls=CallFormat(opener=f"{_M3}<tool_call>", closer=f"{_M3}</tool_call>"),
    call=Series(f'{_M3}<invoke name="', NAME, '">', ElementArguments(_M3, "invoke"), "\n"),
    is_section=True,
    opening="\n",
)
