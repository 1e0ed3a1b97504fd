"""A server span for each request, which the jobs that it submits carry across the queue."""

from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.tracing import Tracer
from tokenmill_api.telemetry.traffic import method_of, route_of


class Tracing:
    """Plain ASGI middleware. It leaves out probes and polls, unless they belong to a trace."""

    def __init__(self, app: ASGIApp, tracer: Tracer) -> None:
        self._app = app
        self._tracer = tracer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        parent = dict(scope.get("headers", ())).get(b"traceparent", b"").decode("latin-1")
        if scope["type"] == "http" and (parent or scope["method"] == "POST"):
            await self._trace(parent, scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _trace(self, parent: str, scope: Scope, receive: Receive, send: Send) -> None:
        method = method_of(scope)
        span = self._tracer.start(method, parent, "SERVER")
        scope["state"]["traceparent"] = span.traceparent
        reply: Message = {"status": 500, "headers": ()}  # an exception is answered further out

        def watch(message: Message) -> Awaitable[None]:
            nonlocal reply
            if message["type"] == "http.response.start":
                reply = message
            return send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            route, status = route_of(scope), reply["status"]
            attributes = {
                "http.request.method": method,
                "http.route": route,
                "http.response.status_code": status,
            }
            if job_id := dict(reply["headers"]).get(b"x-job-id"):
                attributes["tokenmill.job.id"] = job_id.decode()
            span.rename(f"{method} {route}")
            span.end(attributes, error=str(status) if status >= 500 else "")
