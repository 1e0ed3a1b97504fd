"""Arguments that stand one by one between tags, as bare text whose type the schema gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill_api.limits import MAX_HELD_ARGUMENTS
from tokenmill_api.parsing.collector import CallCollector
from tokenmill_api.parsing.markup.json_parts import copy_value, in_string, to_json
from tokenmill_api.parsing.markup.lark import Lark, quote
from tokenmill_api.parsing.markup.parts import Call, Part, Signature
from tokenmill_api.parsing.markup.schemas import KINDS, keywords_of
from tokenmill_api.parsing.markup.shapes import Json, Shape, Text, held_shape, is_anything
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
from tokenmill_api.parsing.scanner import Reading, Scanner, Sink
from tokenmill_api.parsing.syntax import ArgumentKinds


@dataclass(frozen=True, kw_only=True)
class TaggedArguments(Part):
    key_opener: str
    key_closer: str
    value_opener: str = ""
    json_opener: str = ""
    """In place of `value_opener`, where the markup itself says that a value is no string."""
    value_closer: str
    padding: str = ""
    """On either side of a value, and no part of it."""
    end: str
    outer_closer: str = ""
    """What follows `end`. Set it for models that drop closing tags, to have their calls read."""

    def read(self, scanner: Scanner, calls: CallCollector) -> Reading[None]:
        calls.write("{")
        comma = ""
        is_lenient = bool(self.outer_closer) and not calls.is_held
        unused = {key + self.key_closer for key in calls.kinds} if is_lenient else None
        while (yield from scanner.accept(self.key_opener.strip())):
            key = yield from scanner.word(KEY_CHARACTERS)
            if unused:
                unused.discard(key + self.key_closer)
            yield from scanner.expect(self.key_closer)
            calls.write(f"{comma}{to_json(key)}: ")
            stated = calls.kinds.get(key if key in calls.kinds else OTHER_KEYS, NOT_STRING)
            kinds = yield from self._read_opener(scanner, stated)
            yield from self._read_value(scanner, kinds, calls.write, unused)
            comma = ", "
        if not (is_lenient and (yield from scanner.sees(self.outer_closer))):
            yield from scanner.expect(self.end.strip())
        calls.write("}")
        calls.end_arguments()

    def rule(self, lark: Lark, function: Signature) -> str:
        shape = held_shape(function, depth=0)
        opener = lark.marker(self.key_opener)
        rules = []
        for key, value, is_required in shape.listed:
            body = f"{opener} {quote(checked_key(key))} "
            body += self._value_rule(lark, value)
            rules.append(lark.rule(body) + "?" * (not is_required))
        if others := shape.others:
            # Bare text can spell anything, unless the markup says that it is a string.
            values = (
                [Text(), *[others] * bool(self.json_opener)] if is_anything(others) else [others]
            )
            rest = lark.either(self._value_rule(lark, value) for value in values)
            body = f"{opener} {KEY_TERMINAL} {rest}"
            rules.append(f"{lark.rule(body)}{{0,{MAX_HELD_ARGUMENTS}}}")
        return " ".join([*rules, lark.marker(self.end)])

    def write(self, call: Call) -> str:
        return "".join(self._write(*each) for each in call.arguments.items()) + self.end

    def markers(self) -> tuple[str, ...]:
        openers = (self.value_opener.strip(), self.json_opener.strip())
        return (*self._next, self.key_closer, *openers, self.value_closer)

    def kinds(self, function: Signature) -> ArgumentKinds:
        return {key: kinds_of(each, function) for key, each in children(shape_of(function, 0))}

    @property
    def _next(self) -> tuple[str, str]:
        return self.key_opener.strip(), self.end.strip()

    def _read_opener(self, scanner: Scanner, kinds: Sequence[str]) -> Reading[Sequence[str]]:
        as_text, as_json = self.value_opener.strip(), self.json_opener.strip()
        if as_json:
            is_text = (yield from scanner.expect(as_text, as_json)) == as_text
            return () if is_text else KINDS
        if as_text:
            yield from scanner.expect(as_text)
        return kinds

    def _read_value(
        self, scanner: Scanner, kinds: Sequence[str], write: Sink, unused: set[str] | None
    ) -> Reading[None]:
        if self.padding and (yield from scanner.peek()) == self.padding:
            scanner.take(1)
        if not kinds:
            write('"')
            yield from self._copy_text(scanner, in_string(write), unused)
            write('"')
            return
        parts: list[str] = []
        if "string" in kinds:
            yield from copy_value(scanner, self.value_closer, parts.append)
        yield from self._copy_text(scanner, parts.append, unused)
        write(typed_json("".join(parts), kinds))

    def _copy_text(self, scanner: Scanner, sink: Sink, unused: set[str] | None) -> Reading[None]:
        """A value may quote its closer, so only one that more markup follows is the end.

        `unused` is set if the closer may be missing. The value then also ends before one of these
        keys, and before the end of the call.
        """
        closers = (self.padding + self.value_closer, self.value_closer)
        followers: dict[str, tuple[str, ...]]
        if unused is None:
            followers = dict.fromkeys(closers, self._next)
        else:
            followers = dict.fromkeys(closers, (*self._next, self.outer_closer))
            followers |= {self.key_opener: (*unused,), self.end.rstrip(): (self.outer_closer,)}
        while True:
            marker = yield from scanner.copy_until([*followers], sink)
            if (yield from scanner.sees(*followers[marker], after=len(marker))):
                scanner.take(len(marker) * (marker in closers))
                return
            sink(scanner.take(len(marker)))

    def _value_rule(self, lark: Lark, shape: Shape) -> str:
        """From the end of the key to the end of the value."""
        options = []
        closer = self.padding + self.value_closer
        if isinstance(shape, Text):
            text = shape.terminal(lark, self.value_closer)
            if shape.is_nullable and not self.json_opener:
                text = lark.terminal(f'{text} | "null"')
            value = lark.between(self.padding, text, closer, may_be_empty=shape.may_be_empty)
            options.append(f"{lark.marker(self.value_opener)} {value}")
        if isinstance(shape, Json) or (shape.is_nullable and self.json_opener):
            value = _json_rule(lark, shape) if isinstance(shape, Json) else '"null"'
            opener = lark.marker(self.json_opener or self.value_opener)
            options.append(f"{opener} {lark.marker(self.padding)} {value} {lark.marker(closer)}")
        return f"{lark.literal(self.key_closer)} {lark.either(options)}"

    def _write(self, key: str, value: Any) -> str:
        opener, text = self.value_opener, value
        if not isinstance(value, str):
            opener, text = self.json_opener or opener, to_json(value)
        head = f"{self.key_opener}{key}{self.key_closer}{opener}"
        return f"{head}{self.padding}{text}{self.padding}{self.value_closer}"


def _json_rule(lark: Lark, shape: Json) -> str:
    """Some models were trained on booleans as Python prints them."""
    is_boolean = keywords_of(shape.schema) == {"type"} and shape.schema["type"] == "boolean"
    return '("true" | "false" | "True" | "False")' if is_boolean else shape.rule(lark)
