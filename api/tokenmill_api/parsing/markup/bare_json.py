"""Arguments like JSON, but with bare keys, and with strings between two markers and not escaped."""

import re
from dataclasses import dataclass
from typing import Any

from tokenmill_api.limits import MAX_HELD_ARGUMENTS, MAX_JSON_DEPTH
from tokenmill_api.parsing.collector import CallCollector
from tokenmill_api.parsing.markup.json_parts import copy_string, in_string, to_json
from tokenmill_api.parsing.markup.lark import Lark, quote
from tokenmill_api.parsing.markup.parts import Call, Part, Signature
from tokenmill_api.parsing.markup.shapes import (
    Items,
    Json,
    Members,
    Shape,
    Text,
    held_shape,
    is_anything,
)
from tokenmill_api.parsing.scanner import Mismatch, Reading, Scanner, Sink

_KEY = re.compile(r'[^:{}<"]*')
_KEY_TERMINAL = r'/[^:{}<",\s]{1,128}/'
_SCALAR = re.compile(r"[a-zA-Z0-9.+-]*")
_PYTHON_SCALARS = {"None": "null", "True": "true", "False": "false"}
_DEPTH = 6


@dataclass(frozen=True)
class BareJsonArguments(Part):
    """Reads plain JSON too, at any level."""

    quote: str

    def read(self, scanner: Scanner, calls: CallCollector) -> Reading[None]:
        if not (yield from scanner.sees("{")):
            raise Mismatch
        yield from self._read_value(scanner, calls.write, 0)
        calls.end_arguments()

    def rule(self, lark: Lark, function: Signature) -> str:
        return self._rule(lark, held_shape(function, _DEPTH), is_nested=False)

    def write(self, call: Call) -> str:
        return self._write(call.arguments)

    def markers(self) -> tuple[str, ...]:
        return (self.quote,)

    def _read_value(self, scanner: Scanner, write: Sink, depth: int) -> Reading[None]:
        if bracket := (yield from scanner.accept("{", "[")):
            if depth == MAX_JSON_DEPTH:
                raise Mismatch
            yield from self._read_container(scanner, write, bracket, depth + 1)
        elif not (yield from self._read_string(scanner, write)):
            scalar = yield from scanner.word(_SCALAR)
            write(_PYTHON_SCALARS.get(scalar, scalar))

    def _read_container(
        self, scanner: Scanner, write: Sink, bracket: str, depth: int
    ) -> Reading[None]:
        write(bracket)
        closer = "}" if bracket == "{" else "]"
        mark = yield from scanner.accept(closer)
        while mark != closer:
            write(", " if mark else "")
            if bracket == "{":
                if not (yield from self._read_string(scanner, write)):
                    write(to_json((yield from scanner.word(_KEY)).rstrip()))
                write((yield from scanner.expect(":")) + " ")
            yield from self._read_value(scanner, write, depth)
            mark = yield from scanner.expect(",", closer)
        write(closer)

    def _read_string(self, scanner: Scanner, write: Sink) -> Reading[bool]:
        """Whether one came next."""
        yield from scanner.skip_space()
        if (yield from scanner.peek()) == '"':
            yield from copy_string(scanner, write)
        elif (yield from scanner.accept(self.quote)):
            write('"')
            scanner.take(len((yield from scanner.copy_until([self.quote], in_string(write)))))
            write('"')
        else:
            return False
        return True

    def _rule(self, lark: Lark, shape: Shape, *, is_nested: bool = True) -> str:
        if isinstance(shape, Json):
            return self._anything(lark) if is_anything(shape) else shape.rule(lark)
        if isinstance(shape, Text):
            text = shape.terminal(lark, self.quote)
            value = lark.between("", text, self.quote, may_be_empty=shape.may_be_empty)
            body = f"{lark.literal(self.quote)} {value}"
        elif isinstance(shape, Items):
            body = f'"[" {_list(self._rule(lark, shape.item), shape.fewest, shape.most)} "]"'
        else:
            body = f'"{{" {self._members(lark, shape)} "}}"'
        return lark.rule(body + ' | "null"' * (shape.is_nullable and is_nested))

    def _members(self, lark: Lark, shape: Members) -> str:
        if shape.others:
            member = lark.rule(f'{_KEY_TERMINAL} ":" {self._rule(lark, shape.others)}')
            return _list(member, 0, MAX_HELD_ARGUMENTS)
        # Built from the end: what may follow a member, and what may stand where none has come.
        rest = first = ""
        for key, value, is_required in sorted(shape.listed, key=lambda it: it.key.lower())[::-1]:
            member = lark.rule(f"{quote(self._key(key) + ':')} {self._rule(lark, value)}")
            here = f"{member} {rest}"
            first = lark.rule(here if is_required else f"{here} | {first}")
            rest = lark.rule(f'("," {member}){"?" * (not is_required)} {rest}')
        return first

    def _anything(self, lark: Lark) -> str:
        name = "any_value"
        member = lark.rule(f'{_KEY_TERMINAL} ":" {name}')
        options = [
            self._rule(lark, Text()),
            lark.json({"type": ["number", "boolean", "null"]}),
            f'"[" {_list(name, 0, None)} "]"',
            f'"{{" {_list(member, 0, MAX_HELD_ARGUMENTS)} "}}"',
        ]
        return lark.define(name, " | ".join(options))

    def _key(self, key: str) -> str:
        return key if key and _KEY.fullmatch(key) and key == key.strip() else to_json(key)

    def _write(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self.quote}{value}{self.quote}"
        if isinstance(value, list):
            return f"[{','.join(map(self._write, value))}]"
        if isinstance(value, dict):
            keys = sorted(value, key=str.lower)
            return f"{{{','.join(f'{self._key(key)}:{self._write(value[key])}' for key in keys)}}}"
        return to_json(value)


def _list(item: str, fewest: int, most: int | None) -> str:
    more = f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}'
    return f"({item} {more * (most != 1)}){'?' * (not fewest)}"
