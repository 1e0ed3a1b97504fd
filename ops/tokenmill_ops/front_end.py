"""Calls to a front end, for `status` and the commands that administer. A fault is one line."""

import json
import re
from collections.abc import Mapping
from typing import Self, TypeVar
from urllib.parse import quote, urlencode

import httpx
import msgspec

from tokenmill.errors import StartupError
from tokenmill.logs import printable

_TIMEOUT_SECONDS = 10
_LONGEST_CAUSE = 1000

_T = TypeVar("_T")


class FrontEnd:
    """It follows no redirect, so its key goes to `url` alone."""

    def __init__(
        self, url: str, api_key: str | None, *, hint: str = "", is_direct: bool = False
    ) -> None:
        """`hint` follows a fault that another key or URL may mend. `is_direct` uses no proxy."""
        if api_key and not re.fullmatch(r"[!-~]+", api_key):
            raise StartupError("--api-key may hold only visible ASCII characters")
        self._url = without_v1(url)
        try:
            self._public_url = httpx.URL(self._url).copy_with(userinfo=b"")
        except httpx.InvalidURL as error:
            raise StartupError(f"--url: {error}") from None
        self._hint = hint and f" ({hint})"
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._client = httpx.Client(headers=headers, trust_env=not is_direct)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def call(
        self,
        method: str,
        path: str,
        answer: type[_T],
        *,
        query: Mapping[str, object] | None = None,
        body: Mapping[str, object] | None = None,
        seconds: float = _TIMEOUT_SECONDS,
    ) -> _T:
        """`path` is under /v1. No message repeats it, since a key may be mistaken for its id."""
        given = {name: value for name, value in (query or {}).items() if value is not None}
        search = f"?{urlencode(given, errors='replace')}" if given else ""
        url = self._public_url
        try:
            reply = self._client.request(
                method,
                f"{self._url}/v1{path}{search}",
                content=json.dumps(body) if body else None,
                headers={"content-type": "application/json"} if body else None,
                timeout=httpx.Timeout(seconds, connect=_TIMEOUT_SECONDS),
            )
        except httpx.ReadTimeout:
            raise _fault(f"{url} did not answer within {seconds:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise _fault(f"cannot reach {url}: {error}{self._hint}") from None
        if (status := reply.status_code) == 401:
            raise _fault(f"{url} needs a valid key: set TOKENMILL_API_KEY or --api-key{self._hint}")
        if not reply.is_success:
            hint = self._hint if status == 403 else ""
            raise _fault(f"{url} answered {status}: {_cause(reply)}{hint}")
        try:
            return msgspec.json.decode(reply.content, type=answer)
        except (msgspec.DecodeError, UnicodeError):
            raise _fault(f"{url} did not answer as a tokenmill front end does") from None


def without_v1(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def segment(name: str) -> str:
    """An id or a name as one part of a path, even if it is `..`."""
    if not name:
        raise StartupError("the id or name is empty")
    return quote(name, safe="", errors="replace").replace(".", "%2E")


def _fault(message: str) -> StartupError:
    return StartupError(printable(message))


def _cause(reply: httpx.Response) -> str:
    try:
        return str(reply.json()["error"]["message"])[:_LONGEST_CAUSE]
    except (ValueError, LookupError, TypeError):
        return reply.reason_phrase
