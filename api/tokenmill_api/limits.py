"""The stated limits of a request, and a JSON decoder that holds a body to them."""

import json
import math
from collections.abc import Iterable
from typing import Any

import msgspec

from tokenmill.errors import RequestError

MAX_BODY_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 128
MAX_JSON_PARTS = 2**19
"""Objects, arrays and keys. Decoding holds the GIL, and these are what makes it slow."""
MAX_N = 128
MAX_PROMPTS = 2048
"""Also the inputs to embed, and the documents to rerank."""
MAX_INPUT_TOKENS = 2**21
"""In all of those inputs, or of those documents with the query counted for each."""
MAX_CHOICES = 4096
"""Prompts times `n`."""
MAX_REPEATED_VALUES = 2**21
"""What the choices after a prompt's first repeat of it: tokens and logprobs, or characters."""
MAX_REPLY_TOKENS = 2**22
"""The choices of a reply, times the tokens that each may have."""
MAX_REPLY_LOGPROBS = 2**22
"""One for each scored token of the prompts and choices, and one for each of its alternatives."""
MAX_PROMPT_LOGPROBS = 2**19
"""The same for one prompt, whose scores are one write to the store, of about 30 bytes each."""
MAX_MESSAGES = 16384
MAX_TOOLS = 512
MAX_TOOL_GRAMMAR_LENGTH = 2**16
"""Characters in the grammar of a custom tool."""
MAX_REFERENCED_RESPONSES = 1024
"""Stored responses whose items one request refers to."""
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_TOKEN_IDS = 1024
MAX_BAD_WORDS = 1024
MAX_PHRASE_LENGTH = 1024
"""Characters in a stop string, a bad word or a cache salt."""
MAX_TOKENIZE_LENGTH = 2**21
"""Characters for /tokenize, and tokens for /detokenize. Neither is bound by a context."""
MAX_HELD_CALLS = 32
"""Calls in one reply, when a grammar holds them."""
MAX_HELD_ARGUMENTS = 64
"""Keys that no schema lists, in one object of such a call that is not written as JSON."""

_MOST_VALUES_TO_SEARCH = 2**16

Path = Iterable[str | int]


def decode_json(raw: bytes) -> dict[str, Any]:
    """A request's body, in which every number is finite and every string is valid Unicode."""
    if _count_parts(raw) > MAX_JSON_PARTS and _count_parts(_outside_strings(raw)) > MAX_JSON_PARTS:
        raise RequestError(f"The body has more than {MAX_JSON_PARTS} objects, arrays and keys.")
    try:
        body = msgspec.json.decode(raw)
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _explain(raw) or RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    if raw.count(b"[") + raw.count(b"{") > MAX_JSON_DEPTH:
        _check_depth(body)
    return body


def spell_path(path: Path) -> str:
    """A place in a body, as in `messages[0].content`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path)
    return "".join(steps).removeprefix(".").encode(errors="backslashreplace").decode()


def _count_parts(raw: bytes) -> int:
    return sum(map(raw.count, (b"[", b"{", b":")))


def _outside_strings(raw: bytes) -> bytes:
    unescaped = raw.replace(rb"\\", b"").replace(rb"\"", b"")
    return b"".join(unescaped.split(b'"')[::2])


def _too_deep() -> RequestError:
    return RequestError(f"The body is nested more than {MAX_JSON_DEPTH} levels deep.")


def _check_depth(body: dict[str, Any]) -> None:
    level: list[Any] = [body]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise _too_deep()


def _explain(raw: bytes) -> RequestError | None:
    """The standard library's parser accepts more, and so can show where the fault lies."""
    if raw.count(b",") > _MOST_VALUES_TO_SEARCH:  # the search runs on the event loop
        return None
    try:
        body = json.loads(raw)
        fault = _find_fault(body) if isinstance(body, dict) else None
    except (ValueError, RecursionError):
        return None
    if fault is None:
        return None
    path, cause = fault
    return RequestError(f"'{spell_path(path)}' {cause}.", param=spell_path(path[:1]))


def _find_fault(value: Any) -> tuple[list[str | int], str] | None:
    if isinstance(value, float) and not math.isfinite(value):
        return [], "is not a finite number"
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            return [], "holds a lone surrogate, which is not valid Unicode"
    elif isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if fault := _find_fault(key) or _find_fault(child):
                return [key, *fault[0]], fault[1]
    return None
