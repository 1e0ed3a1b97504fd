"""Which web pages may call the API."""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.errors import RequestError
from tokenmill_api.http.auth import Keys
from tokenmill_api.http.errors import error_response
from tokenmill_api.http.headers import OWN_HEADERS


def allowing_origins(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    """Answers preflights, and lets pages of these origins read every reply."""
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=OWN_HEADERS,
    )


class ForeignPages:
    """Plain ASGI middleware for a server without keys, which any page could otherwise put to work.

    A browser asks first, with a preflight, before it sends a key, JSON or any method but GET, HEAD
    and POST. So what is left to refuse is a POST of another type.
    """

    def __init__(
        self, app: ASGIApp, allowed_origins: Collection[str], keys: Keys | None = None
    ) -> None:
        self._app = app
        self._keys = keys or Keys([])
        self._allowed = frozenset(allowed_origins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        is_open_post = scope.get("method") == "POST" and not self._keys.are_required
        if is_open_post and self._refuses(headers := Headers(scope=scope)):
            origin = headers.get("origin", "another origin")[:200]
            message = f"A page from {origin} may not use this server. See --allow-origin."
            error = RequestError(message, status=403, code="origin_not_allowed")
            app = error_response(error, {}, scope["path"])
        await app(scope, receive, send)

    def _refuses(self, headers: Headers) -> bool:
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type == "application/json" or self._allowed & {"*", headers.get("origin")}:
            return False
        return _is_from_another_origin(headers)


def _is_from_another_origin(headers: Headers) -> bool:
    # The browser's own verdict holds behind any proxy. It gives one over HTTPS and to loopback.
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    if origin := headers.get("origin"):
        own_hosts = (headers.get("host"), headers.get("x-forwarded-host"))
        return origin.partition("://")[2] not in own_hosts
    return False
