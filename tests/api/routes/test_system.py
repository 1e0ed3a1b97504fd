"""System routes, errors outside any dialect, and the snapshot of the public surface."""

import json
import os
import re
from pathlib import Path

import pytest

from harness import MODEL
from tokenmill import __version__
from tokenmill_api.dialects.registry import DIALECTS
from tokenmill_api.limits import MAX_BODY_BYTES

SNAPSHOT = Path(__file__).with_name("surface.json")


def test_the_front_end_is_healthy_and_ready_with_no_worker(fleet):
    fleet.start_api()
    assert fleet.http.get("/health").is_success and fleet.http.get("/ready").is_success
    assert fleet.http.get("/version").json() == {"version": __version__}
    assert fleet.http.get("/v1/fleet").json()["workers"] == []


def test_models(scripted):
    [listed] = scripted.client().models.list()
    assert (listed.id, listed.max_model_len) == (MODEL, 8192)
    assert scripted.client().models.retrieve(MODEL) == listed


@pytest.mark.parametrize(
    ("method", "path", "status", "param"),
    [
        ("GET", "/v1/nothing", 404, None),
        ("GET", "/v1/completions", 405, None),
        ("GET", "/v1/models/other", 404, "model"),
        ("GET", "/v1/jobs?limit=0", 400, "limit"),
        ("GET", "/v1/jobs/x?wait=nan", 400, "wait"),
    ],
)
def test_every_error_has_openais_shape(scripted, method, path, status, param):
    reply = scripted.http.request(method, path)
    assert (reply.status_code, reply.json()["error"]["param"]) == (status, param)
    assert reply.json()["error"].keys() == {"message", "type", "param", "code"}


def test_an_oversized_body_is_refused_with_or_without_a_stated_length(scripted):
    body = b" " * (MAX_BODY_BYTES + 1)
    for content in (body, iter([body])):
        assert scripted.http.post("/v1/completions", content=content).status_code == 413


def test_the_openapi_document_is_whole(scripted):
    assert scripted.http.get("/docs").is_success
    text = scripted.http.get("/openapi.json").text
    referred = set(re.findall(r'"#/components/schemas/([^"]+)"', text))
    assert referred and referred <= json.loads(text)["components"]["schemas"].keys()


def test_routes_and_request_defaults_match_the_snapshot(scripted):
    """After a deliberate change, run this with UPDATE_SNAPSHOT=1."""
    paths = scripted.http.get("/openapi.json").json()["paths"]
    surface = {
        "routes": sorted(f"{method.upper()} {path}" for path in paths for method in paths[path]),
        "defaults": {
            url: {
                name: "required"
                if field.is_required()
                else repr(field.get_default(call_default_factory=True))
                for name, field in sorted(dialect.request_type.model_fields.items())
            }
            for url, dialect in DIALECTS.items()
        },
    }
    if os.environ.get("UPDATE_SNAPSHOT"):
        SNAPSHOT.write_text(json.dumps(surface, indent=2) + "\n")
    assert surface == json.loads(SNAPSHOT.read_text())
