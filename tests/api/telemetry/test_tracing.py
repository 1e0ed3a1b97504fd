import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from unittest import mock

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness.fleet import Fleet
from harness.scripted import RAISE
from harness.waiting import wait_for
from tokenmill.errors import StartupError
from tokenmill.tracing import Tracer

CALLER = "b7ad6b7169203331"
SERVER_KIND, ERROR_CODE = 2, 2


class Collector(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.raw, self.paths = [], b"", set()

    def wait_for(self, count, **wanted):
        """The spans that have these values, oldest first, once there are `count` of them."""

        def found():
            spans = [span for span in self.spans if wanted.items() <= vars(span).items()]
            return len(spans) >= count and sorted(spans, key=lambda span: span.start)

        return wait_for(found, f"{count} spans with {wanted}")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.raw += body
        self.server.paths.add(self.path)
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = as_dict(resource.resource.attributes)["service.name"]
            for scope in resource.scope_spans:
                self.server.spans += [describe(span, service) for span in scope.spans]
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()


def as_dict(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


def describe(span, service):
    attributes = as_dict(span.attributes)
    return SimpleNamespace(
        name=span.name,
        service=service,
        kind=span.kind,
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        start=span.start_time_unix_nano,
        is_error=span.status.code == ERROR_CODE,
        job=attributes.get("tokenmill.job.id"),
        attributes=attributes,
    )


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=(0.05,)).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def traced(tmp_path_factory, card, collector):
    with Fleet(tmp_path_factory.mktemp("traced"), card) as fleet:
        fleet.start_api(otlp_endpoint=collector.url)
        fleet.start_worker(otlp_endpoint=f"{collector.url}/v1/traces/", step_seconds=0.02)
        yield fleet


def test_a_trace_follows_a_job_through_the_queue_and_two_workers(traced, collector):
    trace = "0af7651916cd43dd8448eb211c80319c"
    body = {"prompt": "zanzibar", "max_tokens": 8000, "ignore_eos": True}
    job_id = traced.http.post(
        "/v1/jobs?zanzibar",
        json={"url": "/v1/completions", "body": body},
        headers={"traceparent": f"00-{trace}-{CALLER}-01"},
    ).json()["id"]
    traced.wait_for_tokens(job_id)
    traced.workers[0].terminate()
    assert traced.workers[0].wait() == 0
    logged = traced.job(job_id)["progress"]["generated_tokens"]
    traced.start_worker(otlp_endpoint=collector.url, step_seconds=0.02)
    traced.wait_for_tokens(job_id, logged + 1)
    traced.http.post(f"/v1/jobs/{job_id}/cancel")

    server, queue, first, second = collector.wait_for(4, trace=trace, job=job_id)
    assert (server.name, server.kind, server.parent) == ("POST /v1/jobs", SERVER_KIND, CALLER)
    assert (server.service, server.attributes["http.response.status_code"]) == (
        "tokenmill-api",
        202,
    )
    assert [(span.name, span.parent, span.service) for span in (queue, first, second)] == [
        (name, server.id, "tokenmill-worker") for name in ("queue", "generate", "generate")
    ]
    assert first.attributes["tokenmill.outcome"] == "handed_back"
    assert second.attributes["tokenmill.outcome"] == "cancelled"
    assert second.attributes["tokenmill.resumed_tokens"] == logged
    assert first.attributes["tokenmill.worker.id"] != second.attributes["tokenmill.worker.id"]
    assert collector.paths == {"/v1/traces"} and b"zanzibar" not in collector.raw


def test_the_callers_sampling_holds_a_bad_header_starts_a_trace_and_failures_show(
    traced, collector
):
    def complete(prompt, traceparent):
        body, headers = {"prompt": prompt, "max_tokens": 1}, {"traceparent": traceparent}
        return traced.http.post("/v1/completions", json=body, headers=headers).headers["x-job-id"]

    unsampled = complete("a", f"00-{'1' * 32}-{CALLER}-00")
    traced.http.get("/health")
    failing = complete(RAISE, b"00-\xff-junk")
    tenures = collector.wait_for(3, job=failing, name="generate")
    [server] = collector.wait_for(1, job=failing, kind=SERVER_KIND)
    assert server.parent == "" and server.is_error
    assert [(each.trace, each.is_error) for each in tenures] == [(server.trace, True)] * 3
    assert not [span for span in collector.spans if span.job == unsampled or "GET" in span.name]


def test_without_the_flag_no_tracer_is_imported():
    program = """
import sys
from tokenmill.settings import ApiSettings
from tokenmill_api.app import create_app
import tokenmill_worker.serving.observer
create_app(ApiSettings(), [])
print("opentelemetry.sdk.trace" in sys.modules)
create_app(ApiSettings(otlp_endpoint=sys.argv[1]), [])
print("opentelemetry.sdk.trace" in sys.modules)
"""
    with Collector() as unused:
        output = subprocess.check_output([sys.executable, "-c", program, unused.url], text=True)
    assert output.split() == ["False", "True"]


@pytest.mark.parametrize("endpoint", ["127.0.0.1:4318", "grpc://127.0.0.1", "http://", "http://[:"])
def test_a_bad_endpoint_is_named(endpoint):
    with pytest.raises(StartupError, match="--otlp-endpoint must be"):
        Tracer(endpoint, "test")


def test_a_missing_extra_is_named(collector):
    missing = mock.patch.dict(sys.modules, {"opentelemetry.sdk.trace": None})
    with missing, pytest.raises(StartupError, match="`tracing` extra"):
        Tracer(collector.url, "test")
