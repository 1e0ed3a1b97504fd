"""Reads a function's JSON schema, which may be of any quality, in bounded time."""

import json
import re
from contextlib import suppress
from typing import Any, TypeAlias
from urllib.parse import unquote

from msgspec.json import encode

from tokenmill.errors import GrammarError
from tokenmill_api.limits import MAX_BODY_BYTES
from tokenmill_api.parsing.markup.parts import Signature

Schema: TypeAlias = dict[str, Any]

ANY_OBJECT = {"type": "object"}
KINDS = ("array", "boolean", "integer", "null", "number", "object", "string")
# Those that limit a value. Any other keyword is a note, as JSON Schema has it.
_KEYWORDS = frozenset(
    {"type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef"}
    | {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
    | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
    | {"minLength", "maxLength", "pattern", "format"}
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems"}
    | {"uniqueItems", "contains", "minContains", "maxContains"}
    | {"properties", "required", "additionalProperties", "unevaluatedProperties"}
    | {"patternProperties", "propertyNames", "minProperties", "maxProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas"}
)
_LOCAL_REFERENCE = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*")')
_CLOSED = {"additionalProperties": False}
_NO_ARGUMENTS = {"type": "object", "properties": {}, **_CLOSED}
_PLAIN_KEYWORDS = frozenset(
    {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}
)
_MAX_BRANCHES = 64  # references can loop, or double at each step
_MAX_GROWTH, _SMALL_SCHEMA = 8, 16_384  # in bytes of JSON, when references are followed
_KIND_OF = {
    list: "array",
    bool: "boolean",
    int: "integer",
    type(None): "null",
    float: "number",
    dict: "object",
    str: "string",
}


def arguments_schema(function: Signature) -> Schema:
    """What a grammar holds the arguments to."""
    schema = function.schema
    if not function.is_enforced:
        return ANY_OBJECT
    if not schema:
        return _NO_ARGUMENTS
    if schema.get("type", "object") != "object":
        raise GrammarError(f"the parameters of {function.name!r} must have the type 'object'")
    return schema | ANY_OBJECT | (_CLOSED if _lists_every_key(schema) else {})


def keywords_of(schema: Any) -> set[str]:
    return {key for key in _KEYWORDS if key in schema} if isinstance(schema, dict) else set()


def kind_of(value: Any) -> str:
    return _KIND_OF.get(type(value), "")


class Schemas:
    """The parts of one schema, whose references point into it."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._allowance = _MAX_GROWTH * len(encode(root)) + _SMALL_SCHEMA
        self._num_copied = 0
        self._targets: dict[str, tuple[Any, int]] = {}

    def options(self, schema: Any) -> list[Any]:
        """Schemas that together allow just what this does: it alone, if it cannot be split."""
        found, pending = [], [schema]
        for _ in range(_MAX_BRANCHES):
            if parts := self._split(each := pending.pop()):
                pending += reversed(parts)
            else:
                found.append(each)
            if not pending:
                return found
        return [schema]

    def kinds(self, schema: Any) -> set[str]:
        """The JSON types that a value may have, or more."""
        found: set[str] = set()
        pending = [schema]
        for _ in range(_MAX_BRANCHES):
            each = pending.pop()
            if not isinstance(each, dict):
                break
            if stated := _stated_kinds(each):
                found |= stated
            elif parts := self._branches(each):
                pending += parts
            else:
                break
            if not pending:
                return found
        return set(KINDS)

    def standalone(self, schema: Any) -> Schema:
        """A part as a schema of its own, with all that it may refer to."""
        if not isinstance(schema, dict):
            return {} if schema is True else {"allOf": [schema]}
        names: dict[str, str] = {}
        pending: list[tuple[str, Any]] = []

        def renamed(reference: re.Match[str]) -> str:
            if (pointer := json.loads(reference[1])) not in names:
                try:
                    pending.append((name := f"part_{len(names)}", self._find(pointer)))
                except (LookupError, TypeError, ValueError):
                    raise GrammarError(f"the reference {pointer[:200]!r} leads nowhere") from None
                names[pointer] = name
            return f'"$ref": "#/$defs/{names[pointer]}"'

        def moved(part: Any) -> Any:
            kept = (
                {key: part[key] for key in part if key in _KEYWORDS}
                if isinstance(part, dict)
                else part
            )
            return json.loads(_LOCAL_REFERENCE.sub(renamed, json.dumps(kept)))

        whole: Schema = moved(schema)
        for name, target in pending:  # which grows meanwhile
            whole.setdefault("$defs", {})[name] = moved(target)
            self._num_copied += len(encode(target))
            if self._num_copied > 2 * MAX_BODY_BYTES:
                raise GrammarError("too large: its references are repeated too often")
        return whole

    def parts(self, schema: Any) -> list[Schema]:
        """It, and the schemas that it refers to or combines."""
        found = [schema]
        for each in found:  # which grows meanwhile
            if isinstance(each, dict) and len(found) < _MAX_BRANCHES:
                found += self._branches(each)
        return [each for each in found if isinstance(each, dict)]

    def _split(self, schema: Any) -> list[Any]:
        if not isinstance(schema, dict):
            return []
        if isinstance(kinds := schema.get("type"), list):
            return [schema | {"type": kind} for kind in kinds[:_MAX_BRANCHES]]
        keywords, parts = keywords_of(schema), self._branches(schema)
        is_alone = keywords in ({"$ref"}, {"allOf"}) and len(parts) == 1
        return parts if is_alone or keywords == {"anyOf"} else []

    def _branches(self, schema: Schema) -> list[Any]:
        lists = (schema.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
        parts = [part for each in lists if isinstance(each, list) for part in each[:_MAX_BRANCHES]]
        if isinstance(pointer := schema.get("$ref"), str):
            with suppress(LookupError, TypeError, ValueError):
                parts.append(self._follow(pointer))
        return parts

    def _follow(self, pointer: str) -> Any:
        """Past its allowance a reference counts as unknown, which any caller must expect anyway."""
        if self._allowance > 0 and pointer not in self._targets:
            self._targets[pointer] = (target := self._find(pointer)), len(encode(target))
        target, size = self._targets[pointer]
        self._allowance -= size
        if self._allowance < 0:
            raise LookupError(pointer)
        return target

    def _find(self, pointer: str) -> Any:
        if pointer.partition("/")[0] != "#":
            raise LookupError(pointer)
        found: Any = self._root
        for step in pointer.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            found = found[int(key) if isinstance(found, list) else key]
        return found


def _stated_kinds(schema: Schema) -> set[str]:
    stated, values = schema.get("type"), schema.get("enum")
    kinds = {kind for kind in KINDS if kind in (stated if isinstance(stated, list) else [stated])}
    if not kinds and ("const" in schema or isinstance(values, list)):
        kinds = set(map(kind_of, [schema["const"]] if "const" in schema else schema["enum"]))
    if kinds and schema.get("nullable"):  # as OpenAPI 3.0 spells it
        kinds.add("null")
    return kinds | {"integer"} if "number" in kinds else kinds


def _lists_every_key(schema: Schema) -> bool:
    """JSON Schema allows other keys by default, but a function takes no arguments made up."""
    listed, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _PLAIN_KEYWORDS
        and isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in listed for key in required)
    )
