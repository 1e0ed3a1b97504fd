"""Phi-4-mini, whose template reads the tools from the system message."""

from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.markup.json_parts import JsonCall
from tokenmill_api.parsing.syntax import CallFormat

PHI4_MINI = Format(
    name="phi4_mini",
    sign=r"<\|/tool\|>",
    calls=CallFormat(opener="<|tool_call|>", closer="]<|/tool_call|>"),
    call=JsonCall(),
    is_section=True,
    opening="[",
    between=", ",
)
