"""Arguments, and whole calls, that are written as JSON."""

import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenmill_api.parsing.collector import CallCollector
from tokenmill_api.parsing.markup.lark import Lark, escape
from tokenmill_api.parsing.markup.parts import NAME, Call, Part, Signature
from tokenmill_api.parsing.markup.schemas import arguments_schema
from tokenmill_api.parsing.scanner import Mismatch, Reading, Scanner, Sink

_IN_STRING = re.compile(r'[^"\\]*')
_IN_OBJECT = re.compile(r'[^"{}<]*')


class JsonArguments(Part):
    def read(self, scanner: Scanner, calls: CallCollector) -> Reading[None]:
        yield from copy_object(scanner, calls.write)
        calls.end_arguments()

    def rule(self, lark: Lark, function: Signature) -> str:
        return lark.json(arguments_schema(function))

    def write(self, call: Call) -> str:
        return to_json(call.arguments)


JSON_ARGUMENTS = JsonArguments()


@dataclass(frozen=True)
class JsonCall(Part):
    """The object `{"name": ..., <key>: {...}}`."""

    key: str = "arguments"

    def read(self, scanner: Scanner, calls: CallCollector) -> Reading[None]:
        if not calls.is_held:
            parts: list[str] = []
            yield from scanner.skip_space()
            yield from copy_object(scanner, parts.append)
            _release("".join(parts), calls)
            return
        for marker in ("{", '"name"', ":", '"'):
            yield from scanner.expect(marker)
        yield from NAME.read(scanner, calls)
        for markers in (['"'], [","], ['"arguments"', '"parameters"'], [":"]):
            yield from scanner.expect(*markers)
        yield from JSON_ARGUMENTS.read(scanner, calls)
        yield from scanner.expect("}")

    def rule(self, lark: Lark, function: Signature) -> str:
        head = rf'/\{{"name": ?"{escape(function.name)}", ?"{self.key}": ?/'
        return f'{head} {JSON_ARGUMENTS.rule(lark, function)} "}}"'

    def write(self, call: Call) -> str:
        return to_json({"name": call.name, self.key: call.arguments})

    def markers(self) -> tuple[str, ...]:
        return ("{",)


def copy_object(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Follows only strings and braces, so the object may yet be invalid."""
    sink((yield from scanner.expect("{")))
    depth = 1
    while depth:
        yield from scanner.copy(_IN_OBJECT, sink)
        match (yield from scanner.peek()):
            case '"':
                yield from copy_string(scanner, sink)
            case "<":  # the next marker, behind an object that was never closed
                raise Mismatch
            case brace:
                sink(scanner.take(1))
                depth += 1 if brace == "{" else -1


def copy_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    """From a quote that has come, to the one that closes it."""
    sink(scanner.take(1))
    while True:
        yield from scanner.copy(_IN_STRING, sink)
        sink(character := scanner.take(1))
        if character == '"':
            return
        yield from scanner.peek()
        sink(scanner.take(1))


def copy_value(scanner: Scanner, closer: str, sink: Sink) -> Reading[None]:
    """JSON up to a closer that is outside its strings, and that stays unread."""
    while (yield from scanner.copy_until([closer, '"'], sink)) != closer:
        yield from copy_string(scanner, sink)


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def in_string(sink: Sink) -> Sink:
    """Escapes text on its way into a JSON string."""
    return lambda text: sink(to_json(text)[1:-1])


def _release(text: str, calls: CallCollector) -> None:
    try:
        call = msgspec.json.decode(text, type=_Written)
        arguments = bytes(call.arguments or call.parameters).decode() or "{}"
        if arguments.startswith('"'):  # some models quote the object, as the API does
            arguments = msgspec.json.decode(arguments, type=str)
    except (msgspec.DecodeError, RecursionError):
        raise Mismatch from None
    calls.name(call.name)
    calls.write(arguments)
    calls.end_arguments()


class _Written(msgspec.Struct, forbid_unknown_fields=True):
    """A call as models write it. Any other field would be lost, so it makes the call text."""

    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()
    type: str = "function"
    id: str | int | None = None
