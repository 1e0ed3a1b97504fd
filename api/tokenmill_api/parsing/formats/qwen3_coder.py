"""Qwen3-Coder, Qwen3.5 and later, and the models that took over their XML, such as Nemotron 3."""

from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.markup.parts import NAME, Series
from tokenmill_api.parsing.markup.tagged import TaggedArguments
from tokenmill_api.parsing.syntax import CallFormat

_ARGUMENTS = TaggedArguments(
    key_opener="\n<parameter=",
    key_closer=">",
    padding="\n",
    value_closer="</parameter>",
    end="\n</function>\n",
    outer_closer="</tool_call>",
)

QWEN3_CODER = Format(
    name="qwen3_coder",
    sign=r"<tool_call>(\\n|\s)*<function=",
    calls=CallFormat(opener="<tool_call>", closer="</tool_call>", inner_opener="<function="),
    call=Series("\n<function=", NAME, ">", _ARGUMENTS),
    between="\n",
)
