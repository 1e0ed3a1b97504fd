"""OpenTelemetry spans, joined across processes by W3C `traceparent` values.

The exporter is imported only once a Tracer is made. The provider never becomes the global one,
which leaves FastAPI's own telemetry off: its spans would hold each request's path and query.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, TypeAlias
from urllib.parse import urlsplit

from tokenmill import __version__
from tokenmill.errors import StartupError

if TYPE_CHECKING:
    from opentelemetry import trace

Attributes: TypeAlias = Mapping[str, str | int | float | bool]

_TRACES_PATH = "/v1/traces"
_EXPORT_EVERY_MS = 1000
# Short, since a collector that is away holds up an exit for a multiple of it.
_EXPORT_TIMEOUT_SECONDS = 3


class Span:
    def __init__(self, span: "trace.Span") -> None:
        self._span = span

    @property
    def traceparent(self) -> str:
        """Makes this span the parent of others. It carries the decision to sample or not."""
        context = self._span.get_span_context()
        if not context.is_valid:  # OTEL_SDK_DISABLED
            return ""
        return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"

    def rename(self, name: str) -> None:
        self._span.update_name(name)

    def end(self, attributes: Attributes, *, error: str = "") -> None:
        """`error` is a short code, and marks the span as failed."""
        from opentelemetry.trace import StatusCode

        self._span.set_attributes(attributes)
        if error:
            self._span.set_attribute("error.type", error)
            self._span.set_status(StatusCode.ERROR)
        self._span.end()


class Tracer:
    """Exports from a thread of its own, and drops spans rather than wait for the collector."""

    def __init__(self, endpoint: str, service: str) -> None:
        url = _traces_url(endpoint)
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError as error:
            raise StartupError(
                "--otlp-endpoint needs OpenTelemetry: install tokenmill with its `tracing` extra"
            ) from error
        resource = Resource.create({"service.name": service, "service.version": __version__})
        exporter = OTLPSpanExporter(url, timeout=_EXPORT_TIMEOUT_SECONDS)
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(
            BatchSpanProcessor(exporter, schedule_delay_millis=_EXPORT_EVERY_MS)
        )
        self._tracer = self._provider.get_tracer("tokenmill", __version__)
        self._propagator = TraceContextTextMapPropagator()

    def start(
        self,
        name: str,
        traceparent: str,
        kind: Literal["SERVER", "CONSUMER", "INTERNAL"],
        *,
        at: float | None = None,
    ) -> Span:
        """An empty or malformed `traceparent` starts a new trace. `at` is a Unix time."""
        from opentelemetry.trace import SpanKind

        parent = self._propagator.extract({"traceparent": traceparent})
        start_time = None if at is None else int(at * 1e9)
        return Span(self._tracer.start_span(name, parent, SpanKind[kind], start_time=start_time))

    def close(self) -> None:
        """Sends the spans that have ended."""
        self._provider.shutdown()


def _traces_url(endpoint: str) -> str:
    try:
        parts = urlsplit(endpoint)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise StartupError("--otlp-endpoint must be an http:// or https:// URL")
    return parts._replace(
        path=parts.path.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
    ).geturl()
