"""GLM-4.5 and later."""

from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.markup.parts import NAME, Series
from tokenmill_api.parsing.markup.tagged import TaggedArguments
from tokenmill_api.parsing.syntax import CallFormat

_ARGUMENTS = TaggedArguments(
    key_opener="\n<arg_key>",
    key_closer="</arg_key>",
    value_opener="\n<arg_value>",
    value_closer="</arg_value>",
    end="\n</tool_call>",
)

GLM = Format(
    name="glm",
    sign="<arg_key>",
    calls=CallFormat(opener="<tool_call>", closer=""),  # only the closer ends the arguments
    call=Series(NAME, _ARGUMENTS),
    between="\n",
    has_leading_break=True,
)
