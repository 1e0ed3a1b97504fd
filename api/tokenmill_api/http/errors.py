"""Every failure leaves in its dialect's shape, with headers that tell a client whether to retry."""

import logging
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import iter_route_contexts
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tokenmill.broker.store import StoreFull, StoreUnavailable
from tokenmill.errors import RequestError
from tokenmill.events import Ended
from tokenmill_api.dialects.endings import ending_error
from tokenmill_api.dialects.registry import error_body
from tokenmill_api.dialects.rendering import encode
from tokenmill_api.http.headers import request_id_of

logger = logging.getLogger("tokenmill_api.refusals")  # users filter by this documented name

_WORTH_RETRYING = ("job_lost", "log_diverged", "store_unavailable")
_NO_RETRY = {"x-should-retry": "false"}


def ending_response(ending: Ended, headers: Mapping[str, str], path: str = "") -> Response:
    """For a blocking request whose job did not complete."""
    if ending.code in _WORTH_RETRYING:
        error = RequestError(ending.message, status=503, code=ending.code, retry_after=1)
        return error_response(error, headers, path)
    # The fleet has done its own retrying. A job that kills workers must not be sent again.
    return error_response(ending_error(ending), {**headers, **_NO_RETRY}, path)


def install_error_handlers(app: FastAPI) -> None:
    expected = (RequestError, StoreUnavailable, StoreFull, RequestValidationError, HTTPException)
    for kind in (*expected, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle)


async def _handle(request: Request, error: Exception) -> Response:
    headers = error.headers if isinstance(error, HTTPException) else None
    return error_response(_explain(request, error), headers or {}, request.scope["path"])


def _explain(request: Request, error: Exception) -> RequestError:
    match error:
        case RequestError():
            return error
        case StoreUnavailable():
            message = "The store is not reachable. Accepted jobs go on once it is back."
            return RequestError(message, status=503, code="store_unavailable", retry_after=1)
        case StoreFull():
            message = "The store is at its memory limit, and takes no new work for now."
            return RequestError(message, status=429, code="store_full", retry_after=5)
        case RequestValidationError():
            fault = error.errors()[0]
            name = str(fault["loc"][1] if len(fault["loc"]) > 1 else fault["loc"][0])
            return RequestError(f"Invalid '{name}': {fault['msg']}.", param=name)
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
            if error.status_code == 404 and not request.scope["path"].startswith("/v1/"):
                message += ". The API's paths begin with /v1, which the base URL may lack."
            return RequestError(message, status=error.status_code)
        case ClientDisconnect():
            return RequestError("The connection closed before the body was whole.")
        case _:
            return RequestError("The server met an error, which is in its log.", status=500)


def error_response(error: RequestError, headers: Mapping[str, str], path: str = "") -> Response:
    if error.retry_after is not None:
        headers = {**headers, "retry-after": str(error.retry_after)}
    elif error.status == 409:  # the OpenAI SDK would retry it
        headers = {**headers, **_NO_RETRY}
    elif error.status == 408:
        headers = {**headers, "connection": "close"}
    return _Refusal(error, headers, path)


class _Refusal(Response):
    """Logs a line as it is sent, without the message, which may quote the request."""

    media_type = "application/json"

    def __init__(self, error: RequestError, headers: Mapping[str, str], path: str) -> None:
        super().__init__(encode(error_body(error, path)), error.status, headers)
        self._cause = error.code or error.kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fields = {
            "method": scope["method"][:16],
            "route": _route_of(scope),
            "tenant": scope.get("state", {}).get("tenant"),
            "status": self.status_code,
            "error": self._cause,
            "request_id": request_id_of(scope),
        }
        message = "%s %s of %s refused with %d (%s), request %s"
        logger.info(message, *(it or "-" for it in fields.values()), extra={"fields": fields})
        await super().__call__(scope, receive, send)


def _route_of(scope: Scope) -> str:
    """Its template, since a path may be anything that a client typed. A 401 was never routed."""
    if "route" in scope:
        return str(scope["route"].path)
    routes = iter_route_contexts(scope["app"].routes if "app" in scope else ())
    found = (it.path for it in routes if it.path and it.path_regex.match(scope["path"]))
    return next(found, "other")
