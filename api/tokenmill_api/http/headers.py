"""The headers that tell a client how its request was taken."""

import re
import secrets
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill_api.jobs.quotas import Allowance

OWN_HEADERS = (
    *("x-request-id", "request-id", "x-job-id", "x-tokenmill-ignored"),
    *("retry-after", "x-should-retry", "www-authenticate", "content-disposition"),
    *(
        f"x-ratelimit-{figure}-{unit}"
        for unit in ("requests", "tokens")
        for figure in ("limit", "remaining", "reset")
    ),
)
"""Those that a browser hides from a page unless it is told otherwise."""

_MAX_IGNORED_LENGTH = 1000
_MAX_NAME_LENGTH = 200
_REQUEST_ID = re.compile(rb"[\w.:;=+/|@-]{1,200}")


class ReplyHeaders:
    """Plain ASGI middleware. Any reply gets the request's id, and what its route has added."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        added = request_id_headers(dict(scope["headers"]).get(b"x-request-id", b""))
        scope["tokenmill.reply_headers"] = added

        def stamp(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *added]
            return send(message)

        try:
            await self._app(scope, receive, stamp)
        except Exception as error:
            error.add_note(b": ".join(added[0]).decode())  # shown under the logged traceback
            raise


def add_reply_headers(scope: Scope, headers: Mapping[str, str]) -> None:
    """For whichever reply the request comes to, an error included."""
    scope["tokenmill.reply_headers"] += [
        (name.encode(), value.encode()) for name, value in headers.items()
    ]


def request_id_of(scope: Scope) -> str | None:
    return next((value.decode() for _, value in scope.get("tokenmill.reply_headers", ())), None)


def request_id_headers(offered: bytes = b"") -> list[tuple[bytes, bytes]]:
    """OpenAI's SDK reads the first, and Anthropic's the second."""
    request_id = (
        offered if _REQUEST_ID.fullmatch(offered) else f"req_{secrets.token_hex(16)}".encode()
    )
    return [(b"x-request-id", request_id), (b"request-id", request_id)]


def rate_limit_headers(allowances: Iterable[Allowance]) -> dict[str, str]:
    headers = {}
    for each in allowances:
        headers[f"x-ratelimit-limit-{each.unit}"] = str(each.limit)
        headers[f"x-ratelimit-remaining-{each.unit}"] = str(max(each.limit - each.used, 0))
        headers[f"x-ratelimit-reset-{each.unit}"] = f"{each.reset_seconds}s"
    return headers


def ignored_header(names: Sequence[str]) -> dict[str, str]:
    """Names the parts of a request that had no effect. A list that is cut short ends with `...`."""
    listed: list[str] = []
    length = 0
    for name in names:
        listed.append(_plain(name))
        length += len(listed[-1]) + len(", ")
        if length > _MAX_IGNORED_LENGTH:
            listed[-1] = "..."
            break
    return {"x-tokenmill-ignored": ", ".join(listed)} if listed else {}


def _plain(name: str) -> str:
    """A name may hold any text of the client's. It is cut between two characters."""
    plain = ""
    for character in name:
        if len(plain) >= _MAX_NAME_LENGTH:
            return f"{plain}..."
        plain += quote(character, safe="[]:", errors="replace")
    return plain or '""'
