"""Counts and times HTTP requests. A label holds a known value, never a client's text."""

import asyncio
import logging
import time
from collections.abc import Awaitable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("tokenmill_api.traffic")  # users filter by this documented name

OTHER = "other"

_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


def method_of(scope: Scope) -> str:
    method: str = scope["method"]
    return method if method in _METHODS else OTHER


def route_of(scope: Scope) -> str:
    """Its template, once routing is done. A request that lacks a key is never routed."""
    return getattr(scope.get("route"), "path", OTHER)


@dataclass(slots=True)
class _Period:
    """The POST requests since the last summary. Probes and polls are not work."""

    requests: int = 0
    refused: int = 0
    failed: int = 0
    seconds: float = 0.0


class Traffic:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.open_streams = 0
        self._period = _Period()
        self._requests = Counter(
            "tokenmill_http_requests",
            "Requests that have been answered.",
            ["method", "route", "status"],
            registry=registry,
        )
        self._durations = Histogram(
            "tokenmill_http_request_duration_seconds",
            "From a request's headers to the end of its reply.",
            ["method", "route"],
            buckets=_SECONDS,
            registry=registry,
        )
        streams = Gauge("tokenmill_open_streams", "Event streams now open.", registry=registry)
        streams.set_function(lambda: self.open_streams)
        ProcessCollector(registry=registry)

    def record(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method, route, status).inc()
        self._durations.labels(method, route).observe(seconds)
        if method == "POST":
            period = self._period
            period.requests += 1
            period.refused += 400 <= status < 499  # 499 is a client that hung up
            period.failed += status >= 500
            period.seconds += seconds

    async def log_summaries(self, every_seconds: float) -> None:
        """Runs until it is cancelled. With 0 it returns at once."""
        while every_seconds:
            await asyncio.sleep(every_seconds)
            period, self._period = self._period, _Period()
            if period.requests:
                fields = {
                    "requests_per_second": round(period.requests / every_seconds, 2),
                    "request_ms": round(1000 * period.seconds / period.requests, 1),
                    "refused": period.refused,
                    "failed": period.failed,
                    "open_streams": self.open_streams,
                }
                message = "%.1f requests/s, %.0f ms each, %d refused, %d failed, %d open streams"
                logger.info(message, *fields.values(), extra={"fields": fields})


class Measuring:
    """Plain ASGI middleware. A streamed chunk costs it one call and one comparison."""

    def __init__(self, app: ASGIApp, traffic: Traffic) -> None:
        self._app = app
        self._traffic = traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        traffic, started = self._traffic, time.perf_counter()
        status, is_stream = 500, False  # an exception is answered further out

        def watch(message: Message) -> Awaitable[None]:
            nonlocal status, is_stream
            if message["type"] == "http.response.start":
                status = message["status"]
                content_type = dict(message["headers"]).get(b"content-type", b"")
                is_stream = content_type.startswith(b"text/event-stream")
                traffic.open_streams += is_stream
            return send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            traffic.open_streams -= is_stream
            traffic.record(method_of(scope), route_of(scope), status, time.perf_counter() - started)
