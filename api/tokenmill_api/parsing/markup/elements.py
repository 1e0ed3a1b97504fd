"""Arguments as XML elements that nest: a key is a tag's name, and an array holds `item`s."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenmill_api.limits import MAX_HELD_ARGUMENTS, MAX_JSON_DEPTH
from tokenmill_api.parsing.collector import CallCollector
from tokenmill_api.parsing.markup.json_parts import copy_value, in_string, to_json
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
from tokenmill_api.parsing.markup.typed_text import (
    KEY_CHARACTERS,
    KEY_TERMINAL,
    NOT_STRING,
    OTHER_KEYS,
    checked_key,
    children,
    kinds_of,
    shape_of,
    typed_json,
)
from tokenmill_api.parsing.scanner import Mismatch, Reading, Scanner
from tokenmill_api.parsing.syntax import ArgumentKinds

_ITEM = "item"
_DEPTH = 6
_EMPTY: dict[tuple[str, ...], str] = {("array",): "[]", ("object",): "{}"}


@dataclass(frozen=True)
class ElementArguments(Part):
    """A nested value's kinds are kept under its path, such as `edits>item>line>`."""

    prefix: str
    """Stands before every tag, and in no value."""
    end: str
    """The name of the tag that closes the call."""

    def read(self, scanner: Scanner, calls: CallCollector) -> Reading[None]:
        yield from self._read_children(scanner, calls, "", is_array=False)
        yield from scanner.expect(self._closer(self.end))
        calls.end_arguments()

    def rule(self, lark: Lark, function: Signature) -> str:
        members = self._members(lark, held_shape(function, _DEPTH))
        return f"{members} {lark.literal(self._closer(self.end))}"

    def write(self, call: Call) -> str:
        return self._write(call.arguments) + self._closer(self.end)

    def markers(self) -> tuple[str, ...]:
        return (self.prefix,)

    def kinds(self, function: Signature) -> ArgumentKinds:
        return {path: kinds_of(each, function) for path, each in _walk(shape_of(function, _DEPTH))}

    def _closer(self, name: str) -> str:
        return f"{self.prefix}</{name}>"

    def _read_children(
        self, scanner: Scanner, calls: CallCollector, path: str, *, is_array: bool
    ) -> Reading[None]:
        if path.count(">") == MAX_JSON_DEPTH:
            raise Mismatch
        calls.write("[" if is_array else "{")
        comma = ""
        while not (yield from scanner.sees(f"{self.prefix}</")):
            yield from scanner.expect(f"{self.prefix}<")
            key = yield from scanner.word(KEY_CHARACTERS)
            yield from scanner.expect(">")
            calls.write(comma if is_array else f"{comma}{to_json(key)}: ")
            step = key if f"{path}{key}>" in calls.kinds else OTHER_KEYS
            yield from self._read_value(scanner, calls, f"{path}{step}>")
            # A grammar cannot repeat a key that the model made up, so any name closes an element.
            yield from scanner.expect(f"{self.prefix}</")
            yield from scanner.word(KEY_CHARACTERS)
            yield from scanner.expect(">")
            comma = ", "
        calls.write("]" if is_array else "}")

    def _read_value(self, scanner: Scanner, calls: CallCollector, path: str) -> Reading[None]:
        kinds = calls.kinds.get(path, NOT_STRING)
        closer, item = f"{self.prefix}</", f"{self.prefix}<{_ITEM}>"
        if (yield from scanner.sees(self.prefix)) and not (yield from scanner.sees(closer)):
            is_array = "array" in kinds and bool((yield from scanner.sees(item)))
            yield from self._read_children(scanner, calls, path, is_array=is_array)
        elif not kinds:
            calls.write('"')
            yield from scanner.copy_until([self.prefix], in_string(calls.write))
            calls.write('"')
        else:
            parts: list[str] = []
            if "string" in kinds:
                yield from copy_value(scanner, self.prefix, parts.append)
            yield from scanner.copy_until([self.prefix], parts.append)
            empty = _EMPTY.get(tuple(kind for kind in kinds if kind != "null"), "")
            calls.write(typed_json("".join(parts) or empty, kinds))

    def _members(self, lark: Lark, shape: Members) -> str:
        if others := shape.others:
            key = lark.terminal(f"{KEY_TERMINAL} & ~/\\/.*/")
            element = (
                self._anything(lark, key)
                if is_anything(others)
                else self._element(lark, key, others)
            )
            return f"{element}{{0,{MAX_HELD_ARGUMENTS}}}"
        return " ".join(
            self._element(lark, quote(checked_key(key)), value) + "?" * (not is_required)
            for key, value, is_required in shape.listed
        )

    def _anything(self, lark: Lark, key: str) -> str:
        closer = lark.literal(f"{self.prefix}</")
        element = text = self._element(lark, key, Text())
        for _ in range(_DEPTH):
            element = lark.either([text, self._in_tags(lark, key, f"{element}+ {closer}")])
        return element

    def _element(self, lark: Lark, key: str, shape: Shape) -> str:
        closer = f"{self.prefix}</"
        if isinstance(shape, Text):
            text = shape.terminal(lark, self.prefix)
            text = lark.terminal(f'{text} | "null"') if shape.is_nullable else text
            value = lark.between("", text, closer, may_be_empty=shape.may_be_empty)
        else:
            value = f"{self._content(lark, shape)} {lark.literal(closer)}"
        return lark.rule(self._in_tags(lark, key, value))

    def _in_tags(self, lark: Lark, key: str, value: str) -> str:
        """`value` ends with the start of the closing tag."""
        return f'{lark.literal(f"{self.prefix}<")} {key} ">" {value} {key} ">"'

    def _content(self, lark: Lark, shape: Members | Items | Json) -> str:
        if isinstance(shape, Json):
            return shape.rule(lark)
        if isinstance(shape, Members):
            content = self._members(lark, shape)
        else:
            item = self._element(lark, quote(_ITEM), shape.item)
            content = f"{item}{{{shape.fewest},{shape.most or ''}}}"
        return lark.rule(f'"null" | {content}') if shape.is_nullable else content

    def _write(self, value: Any) -> str:
        if not isinstance(value, dict | list):
            return value if isinstance(value, str) else to_json(value)
        pairs = value.items() if isinstance(value, dict) else ((_ITEM, each) for each in value)
        return "".join(
            f"{self.prefix}<{key}>{self._write(each)}{self._closer(key)}" for key, each in pairs
        )


def _walk(shape: Shape, path: str = "") -> Iterator[tuple[str, Shape]]:
    inside = [(_ITEM, shape.item)] if isinstance(shape, Items) else []
    for key, child in children(shape) if isinstance(shape, Members) else inside:
        yield f"{path}{key}>", child
        yield from _walk(child, f"{path}{key}>")
