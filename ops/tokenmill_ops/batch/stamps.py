"""Which request a result answers, and how it ended.

Every result in an output carries a stamp, `v1-<digest>-<ending>`, so the output alone tells a
later run what is left to do. The digest leaves out the token limit: raising it for the rows that
were cut short must not run the others again.
"""

import hashlib
import json
import re
from typing import Any, NamedTuple, Self

from tokenmill.errors import StartupError

STAMP_FIELD = "batch_request"
FAILED, BROKEN, CUT, EMPTY = "failed", "broken", "cut", "empty"
"""Endings. A reply that was truncated is `BROKEN` under a format, and otherwise `CUT` followed by
its limit. An `EMPTY` row asks nothing. A whole reply's ending is its count of tokens."""

_STAMP = re.compile(r"v1-([0-9a-f]{20})-(failed|broken|empty|cut[0-9]{0,12}|[0-9]{1,12})")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")  # the last one given wins
_FORMATS = (
    ("response_format",),
    ("text", "format"),
    ("output_config", "format"),
    ("output_format",),
    ("structured_outputs",),
    *((f"guided_{kind}",) for kind in ("json", "regex", "choice", "grammar")),
)


class Request(NamedTuple):
    digest: str
    token_limit: int | None
    has_format: bool
    """Part of such a reply is of no use."""

    @classmethod
    def of(cls, endpoint: str, raw_body: bytes) -> Self:
        """The same for any spelling of the same JSON."""
        try:
            body = json.loads(raw_body, parse_float=_parse_number)
            limits = [body.pop(name) for name in _LIMITS if _is_limit(body.get(name))]
            raw_body = json.dumps(body, sort_keys=True).encode()
        except (ValueError, RecursionError):  # the server will say what is wrong with it
            body, limits = {}, []
        digest = hashlib.sha256(b"%b %b" % (endpoint.encode(), raw_body)).hexdigest()[:20]
        formats = (dig(body, *path) for path in _FORMATS)
        has_format = any(each and dig(each, "type") != "text" for each in formats)
        return cls(digest, limits[-1] if limits else None, has_format)

    @property
    def cut_ending(self) -> str:
        return f"{CUT}{'' if self.token_limit is None else self.token_limit}"

    def stamp(self, result: dict[str, Any]) -> "Stamp":
        """For a line of the Batch API that answers this request."""
        if not has_succeeded(result):
            return Stamp(self.digest, FAILED)
        body = dig(result, "response", "body")
        if _is_truncated(body):
            return Stamp(self.digest, BROKEN if self.has_format else self.cut_ending)
        tokens = dig(body, "usage", "completion_tokens") or dig(body, "usage", "output_tokens") or 0
        if self.token_limit is not None:  # usage sums the choices, and the limit is for each
            tokens = min(tokens, self.token_limit)
        return Stamp(self.digest, str(tokens))


class Stamp(NamedTuple):
    digest: str
    ending: str

    @classmethod
    def parse(cls, text: object) -> Self | None:
        if match := _STAMP.fullmatch(text := str(text).strip()):
            return cls(match[1], match[2])
        if re.match(r"v(?!1-)[0-9]+-", text):
            raise StartupError("the output was written by a later release of tokenmill")
        return None

    def __str__(self) -> str:
        return f"v1-{self.digest}-{self.ending}"

    @property
    def is_good(self) -> bool:
        return self.ending not in (FAILED, BROKEN, EMPTY)

    @property
    def is_truncated(self) -> bool:
        return self.ending.startswith((CUT, BROKEN))


def has_succeeded(result: dict[str, Any]) -> bool:
    return dig(result, "response", "status_code") == 200 and not result.get("error")


def dig(value: Any, *path: str) -> Any:
    """None where the JSON has another shape."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _is_truncated(body: Any) -> bool:
    return (
        any(dig(choice, "finish_reason") == "length" for choice in dig(body, "choices") or ())
        or dig(body, "status") == "incomplete"
        or dig(body, "stop_reason") == "max_tokens"
    )


def _is_limit(value: Any) -> bool:
    return type(value) is int and 0 <= value < 10**12


def _parse_number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
