"""Llama 3.1 and later, whose call may be a bare JSON object."""

from tokenmill_api.parsing import syntax
from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.markup.json_parts import JsonCall

LLAMA3 = Format(
    name="llama3",
    sign=r"(?s)^(?!.*<function=).*(<\|python_tag\|>|ipython)",  # Functionary has those too
    calls=syntax.LLAMA3,
    call=JsonCall(syntax.LLAMA3.arguments_key),
    between="; ",
)
