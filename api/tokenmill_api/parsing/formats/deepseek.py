"""DeepSeek V3 and R1, V3.1, and the DSML of V3.2 and later."""

from tokenmill_api.parsing.formats.base import Format
from tokenmill_api.parsing.markup.json_parts import JSON_ARGUMENTS
from tokenmill_api.parsing.markup.parts import NAME, Series
from tokenmill_api.parsing.markup.tagged import TaggedArguments
from tokenmill_api.parsing.syntax import CallFormat

_SECTION = CallFormat(opener="<｜tool▁calls▁begin｜>", closer="<｜tool▁calls▁end｜>")
_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DSML = "｜DSML｜"

DEEPSEEK_V3 = Format(
    name="deepseek_v3",
    sign=f"(?s){_SEPARATOR}.*```json",
    calls=_SECTION,
    call=Series(_BEGIN, "function", _SEPARATOR, NAME, "\n```json\n", JSON_ARGUMENTS, "\n```", _END),
    is_section=True,
    between="\n",
)
DEEPSEEK_V3_1 = Format(
    name="deepseek_v3.1",
    sign=_SEPARATOR,
    calls=_SECTION,
    call=Series(_BEGIN, NAME, _SEPARATOR, JSON_ARGUMENTS, _END),
    is_section=True,
)


def _dsml(name: str, prefix: str, section: str, sign: str) -> Format:
    arguments = TaggedArguments(
        key_opener=f'\n<{prefix}parameter name="',
        key_closer='"',
        value_opener=' string="true">',
        json_opener=' string="false">',
        value_closer=f"</{prefix}parameter>",
        end=f"\n</{prefix}invoke>\n",
    )
    return Format(
        name=name,
        sign=f"(?s){_DSML}.*{sign}",
        calls=CallFormat(opener=f"<{prefix}{section}>", closer=f"</{prefix}{section}>"),
        call=Series(f'<{prefix}invoke name="', NAME, '">', arguments),
        is_section=True,
        opening="\n",
        has_leading_break=True,
    )


DEEPSEEK_V3_2 = _dsml("deepseek_v3.2", _DSML, "function_calls", sign="function_calls>")
DEEPSEEK_V4 = _dsml("deepseek_v4", _DSML, "tool_calls", sign="tool_calls>")
DEEPSEEK_V4_1 = _dsml("deepseek_v4.1", f"{_DSML} ", "calls", sign=" calls>")
