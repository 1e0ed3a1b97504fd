"""Mistral, Devstral, Magistral and Ministral, and the JSON list of Mistral Nemo and its elders."""

import hashlib
import re
from collections.abc import Sequence

from tokenmill_api.parsing.collector import CallCollector
from tokenmill_api.parsing.formats.base import Format, Message
from tokenmill_api.parsing.formats.call_ids import with_call_ids
from tokenmill_api.parsing.markup.json_parts import JSON_ARGUMENTS, JsonCall
from tokenmill_api.parsing.markup.lark import Lark
from tokenmill_api.parsing.markup.parts import NAME, NAME_CHARACTERS, Call, Part, Series, Signature
from tokenmill_api.parsing.scanner import Reading, Scanner
from tokenmill_api.parsing.syntax import CallFormat, ThoughtTags

_ID_MARKER = "[CALL_ID]"
_ID = "[a-zA-Z0-9]{9}"


class _CallId(Part):
    """Mistral Small 3.2 makes one up. The client gets an id of ours instead."""

    def read(self, scanner: Scanner, calls: CallCollector) -> Reading[None]:
        if (yield from scanner.accept(_ID_MARKER)):
            yield from scanner.word(NAME_CHARACTERS)

    def rule(self, lark: Lark, function: Signature) -> str:
        return f"({lark.literal(_ID_MARKER)} /{_ID}/)?"

    def write(self, call: Call) -> str:
        return ""

    def markers(self) -> tuple[str, ...]:
        return (_ID_MARKER,)


class _Mistral(Format):
    def history(self, messages: Sequence[Message]) -> Sequence[Message]:
        return with_call_ids(messages, _nine_characters)


def _nine_characters(call_id: str, name: str, number: int) -> str:
    if re.fullmatch(_ID, call_id):
        return call_id
    return hashlib.sha256(f"{number} {call_id}".encode()).hexdigest()[:9]


MISTRAL = _Mistral(
    name="mistral",
    sign=r"\[ARGS\]|\[THINK\]",
    thought=ThoughtTags("[THINK]", "[/THINK]"),
    calls=CallFormat(opener="[TOOL_CALLS]", closer=""),
    call=Series(NAME, _CallId(), "[ARGS]", JSON_ARGUMENTS),
)
MISTRAL_NEMO = _Mistral(
    name="mistral_nemo",
    sign=r"\[TOOL_CALLS\]",
    calls=CallFormat(opener="[TOOL_CALLS]", closer="]"),
    call=JsonCall(),
    is_section=True,
    opening=" [",
    between=", ",
)
