"""Gives a value that is written as bare text between tags the type that its schema asks for."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from tokenmill.errors import GrammarError
from tokenmill_api.parsing.markup.json_parts import to_json
from tokenmill_api.parsing.markup.parts import Signature
from tokenmill_api.parsing.markup.schemas import KINDS, kind_of
from tokenmill_api.parsing.markup.shapes import (
    Json,
    Members,
    Shape,
    Text,
    free_shape,
    held_shape,
    is_anything,
)

NOT_STRING = tuple(kind for kind in KINDS if kind != "string")
"""For a key of which the schema says nothing."""
OTHER_KEYS = "<others"
"""Stands for the keys that a schema does not list. No key can be spelled so."""
KEY_CHARACTERS = re.compile(r'[^<>"\n]*')
KEY_TERMINAL = r'/[^<>"\n]{1,128}/'
_PYTHON_START = re.compile(r"[\[{]|(True|False|None)$")


def shape_of(function: Signature, depth: int) -> Members:
    return held_shape(function, depth) if function.is_enforced else free_shape(function, depth)


def kinds_of(shape: Shape, function: Signature) -> tuple[str, ...]:
    """What a value's bare text may spell, as `ArgumentKinds` has it."""
    if isinstance(shape, Text):
        return ("null",) * shape.is_nullable
    if not isinstance(shape, Json):
        return ("object" if isinstance(shape, Members) else "array", *("null",) * shape.is_nullable)
    if function.is_enforced:
        return KINDS
    allowed = shape.schemas.kinds(shape.schema)
    if "string" not in allowed:  # a wrong number or a null serves a client better than their text
        allowed |= {"null", "number"} if "integer" in allowed else {"null"}
    return tuple(kind for kind in NOT_STRING if kind in allowed)


def children(shape: Members) -> list[tuple[str, Shape]]:
    """The keys whose values have a type."""
    typed = [(OTHER_KEYS, shape.others)] if shape.others and not is_anything(shape.others) else []
    return [(member.key, member.shape) for member in shape.listed] + typed


def typed_json(text: str, kinds: Sequence[str]) -> str:
    """Bare text as JSON: the value that it spells, if that is of one of these kinds."""
    spelled = text.strip()
    with suppress(msgspec.DecodeError, RecursionError):
        return spelled if kind_of(msgspec.json.decode(spelled)) in kinds else to_json(text)
    if _PYTHON_START.match(spelled):  # several templates show values as Python prints them
        with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            if kind_of(value := ast.literal_eval(spelled)) in kinds:
                return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    return to_json(text)


def checked_key(key: str) -> str:
    if not (key and KEY_CHARACTERS.fullmatch(key)):
        raise GrammarError(f"this model writes keys inside tags, which cannot hold {key[:64]!r}")
    return key
