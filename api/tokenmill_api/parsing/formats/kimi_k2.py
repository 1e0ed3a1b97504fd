"""Kimi K2, in which a call's id names its function."""

import re
from collections.abc import Sequence

from tokenmill_api.parsing.collector import CallCollector
from tokenmill_api.parsing.formats.base import Format, Message
from tokenmill_api.parsing.formats.call_ids import with_call_ids
from tokenmill_api.parsing.markup.json_parts import JSON_ARGUMENTS
from tokenmill_api.parsing.markup.lark import Lark, escape
from tokenmill_api.parsing.markup.parts import NAME_CHARACTERS, Call, Part, Series, Signature
from tokenmill_api.parsing.scanner import Mismatch, Reading, Scanner
from tokenmill_api.parsing.syntax import CallFormat

_OPENER = "<|tool_calls_section_begin|>"
_ID = re.compile(r"(?:functions\.)?(.+):[0-9]+")


class _CallId(Part):
    def read(self, scanner: Scanner, calls: CallCollector) -> Reading[None]:
        yield from scanner.skip_space()
        if not (match := _ID.fullmatch((yield from scanner.word(NAME_CHARACTERS)))):
            raise Mismatch
        calls.name(match[1])

    def rule(self, lark: Lark, function: Signature) -> str:
        return rf"/functions\.{escape(function.name)}:[0-9]{{1,5}}/"

    def write(self, call: Call) -> str:
        return call.id or _id_for("", call.name, 0)


class _KimiK2(Format):
    def history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The model imitates the ids that it sees, and one of another form names no function."""
        return with_call_ids(messages, _id_for)


def _id_for(call_id: str, name: str, number: int) -> str:
    prefix = f"functions.{name}:"
    is_own = call_id.startswith(prefix) and call_id.removeprefix(prefix).isdecimal()
    return call_id if is_own else f"{prefix}{number}"


KIMI_K2 = _KimiK2(
    name="kimi_k2",
    sign=re.escape(_OPENER),
    calls=CallFormat(opener=_OPENER, closer="<|tool_calls_section_end|>"),
    call=Series(
        "<|tool_call_begin|>",
        _CallId(),
        "<|tool_call_argument_begin|>",
        JSON_ARGUMENTS,
        "<|tool_call_end|>",
    ),
    is_section=True,
)
