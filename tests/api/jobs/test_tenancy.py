"""Walks every route of the app with no key and as the wrong tenant."""

import re
from types import SimpleNamespace

import openai
import pytest
from fastapi.routing import iter_route_contexts

from harness import MODEL
from harness.fleet import Fleet
from harness.waiting import wait_for
from tests.api.batches.rig import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    endless_row,
    jsonl,
    read_file,
    row,
    run_batch,
    start_batch,
    start_chores,
)
from tokenmill.settings import ApiSettings
from tokenmill_api.app import create_app

ROUTES = sorted(
    (method, route.path)
    for route in iter_route_contexts(create_app(ApiSettings(), []).routes)
    for method in route.methods - {"HEAD"}
)
# Written out, so that opening a route takes a change here as well.
OPEN = {"/", "/health", "/ready", "/version", "/metrics", "/docs", "/redoc", "/openapi.json"}
ADMIN_ROUTES = [route for route in ROUTES if route[1].startswith("/v1/admin/")]
TENANT_ROUTES = [route for route in ROUTES if route not in ADMIN_ROUTES]
SHARED_PARAMETERS = {"model"}
SECRET = "mulberry"
CREATED = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/v1/jobs": {"url": COMPLETIONS, "body": {"prompt": "Hi", "max_tokens": 1}},
}
STATELESS = {"/tokenize", "/detokenize", "/v1/messages/count_tokens", "/v1/responses/input_tokens"}
POOLING = {"/v1/embeddings", "/v1/rerank"}  # tests/fleet/test_pooling.py has their models


def parameters_of(path):
    return set(re.findall(r"{(\w+)", path)) - SHARED_PARAMETERS


def fill(path, ids):
    """Fails for a new kind of parameter, until `rig` makes something for it."""
    return re.sub(r"{(\w+)[^}]*}", lambda match: ids[match[1]], path)


def bearer(tenant, **headers):
    return {"authorization": f"Bearer {tenant}-key", **headers}


@pytest.fixture(scope="module")
def rig(tmp_path_factory, card):
    """The owner has one of everything, and all of it is still running."""
    with Fleet(tmp_path_factory.mktemp("tenancy"), card) as fleet:
        fleet.start_worker(wait=False, step_seconds=0.02)
        start_chores(fleet, wait=False)
        keys = ["owner:owner-key", "stranger:stranger-key"]
        http = fleet.start_api(api_keys=keys, admin_keys=["admin-key"]).http
        added = http.post(
            "/v1/admin/keys", json={"tenant": "added"}, headers=bearer("admin")
        ).json()
        [worker] = wait_for(
            lambda: http.get("/v1/fleet", headers=bearer("admin")).json()["workers"]
        )
        owner, stranger = (fleet.client(api_key=f"{name}-key") for name in ("owner", "stranger"))
        job = {"url": COMPLETIONS, "body": endless_row("a")["body"]}
        batch = start_batch(owner, [endless_row(SECRET)], COMPLETIONS, metadata={"a": SECRET})
        ids = {
            "job_id": owner.post("/jobs", body=job, cast_to=object)["id"],
            "response_id": owner.responses.create(
                model=MODEL, input=SECRET, background=True, extra_body={"ignore_eos": True}
            ).id,
            "file_id": batch.input_file_id,
            "batch_id": batch.id,
        }
        owner.completions.create(model=MODEL, prompt="Hi", max_tokens=1)  # for its usage
        others = {"key_id": added["id"], "worker_id": worker["id"], "model": MODEL}
        yield SimpleNamespace(
            http=http, owner=owner, stranger=stranger, ids=ids, others=others, key=added["key"]
        )


def test_the_walk_covers_the_published_routes(rig):
    paths = rig.http.get("/openapi.json").json()["paths"]
    published = {(method.upper(), path) for path in paths for method in paths[path]}
    assert len(published) > 25
    assert published <= {(method, path.replace(":path", "")) for method, path in ROUTES}


@pytest.mark.parametrize(("method", "path"), ADMIN_ROUTES)
def test_no_tenant_gets_anything_of_an_admins_not_even_for_its_own_job(rig, method, path):
    def admins_view():
        paths = ("keys", "models", "jobs?tenant=owner&status=cancelled")
        replies = [rig.http.get(f"/v1/admin/{it}", headers=bearer("admin")) for it in paths]
        return [[each["id"] for each in reply.json()["data"]] for reply in replies]

    url, before = fill(path, rig.ids | rig.others), admins_view()
    body = {"tenant": "stranger", "model": "another=."}
    callers = [
        ({}, 401),
        (bearer("nobody"), 401),
        (bearer("stranger"), 403),
        (bearer("owner"), 403),
    ]
    for headers, status in [*callers, ({"x-api-key": rig.key}, 403)]:
        for spelling in (url, f"{url}/", url.replace("/admin", "//admin"), f"/v1{url}"):
            reply = rig.http.request(method, spelling, headers=headers, json=body)
            assert reply.status_code == status, spelling
    assert admins_view() == before


@pytest.mark.parametrize(("method", "path"), TENANT_ROUTES)
def test_no_key_and_the_wrong_tenant_get_nothing(rig, method, path):
    url = fill(path, rig.ids | {"model": MODEL})
    for headers in ({}, bearer("nobody")):
        reply = rig.http.request(method, url, headers=headers)
        assert reply.status_code == (200 if path in OPEN else 401)

    reply = rig.http.request(method, url, headers=bearer("stranger"))
    if not parameters_of(path):
        assert not any(text in reply.text for text in (SECRET, '"owner"', *rig.ids.values()))
        return
    # It cannot be told from an id that nobody has.
    [name] = parameters_of(path)
    real = rig.ids[name]
    unused = real[:-6] + "0" * 6
    absent = rig.http.request(method, fill(path, {name: unused}), headers=bearer("stranger"))
    assert (reply.status_code, reply.text) == (404, absent.text.replace(unused, real))
    own = rig.http.get(url[: url.index(real)] + real, headers=bearer("owner"))
    assert own.json()["status"] in ("queued", "validating", "in_progress", "processed")


@pytest.mark.parametrize("name", ["job", "file", "batch"])
def test_a_listing_shows_a_thing_to_its_owner_alone(rig, name):
    path, wanted = f"/v1/{name}{'es' if name == 'batch' else 's'}", rig.ids[f"{name}_id"]
    assert wanted in rig.http.get(path, headers=bearer("owner")).text
    cursor = {"after": wanted[:-6] + "f" * 6}
    assert wanted in rig.http.get(path, params=cursor, headers=bearer("owner")).text
    assert wanted not in rig.http.get(path, params=cursor, headers=bearer("stranger")).text


@pytest.mark.parametrize(
    "path",
    [
        path
        for method, path in TENANT_ROUTES
        if method == "POST" and not parameters_of(path) and path not in STATELESS | POOLING
    ],
)
def test_an_idempotency_key_is_a_tenants_own(rig, path):
    def create(tenant):
        headers = bearer(tenant, **{"idempotency-key": path})
        if path == "/v1/files":
            body = {"data": {"purpose": "batch"}, "files": {"file": ("a", b"")}}
        elif path == "/v1/batches":
            body = {"json": {"input_file_id": file_ids[tenant], "endpoint": CHAT}}
        else:
            body = {"json": CREATED[path]}
        return rig.http.post(path, headers=headers, **body).raise_for_status().json()["id"]

    file_ids = {
        name: getattr(rig, name).files.create(file=("a", jsonl([row("a")])), purpose="batch").id
        for name in ("owner", "stranger")
    }
    assert create("owner") == create("owner") != create("stranger")


def test_no_body_can_name_what_is_anothers(rig):
    ended = rig.owner.responses.create(model=MODEL, input=SECRET, max_output_tokens=1)
    follow_up = {"input": "And?", "max_output_tokens": 1, "previous_response_id": ended.id}
    assert rig.owner.responses.create(model=MODEL, **follow_up).previous_response_id == ended.id
    with pytest.raises(openai.BadRequestError, match="was not found"):
        rig.stranger.responses.create(model=MODEL, **follow_up)
    with pytest.raises(openai.BadRequestError, match="was not found"):
        rig.stranger.post("/jobs", body={"url": RESPONSES, "body": follow_up}, cast_to=object)
    with pytest.raises(openai.NotFoundError):
        rig.stranger.batches.create(
            input_file_id=rig.ids["file_id"], endpoint=COMPLETIONS, completion_window="24h"
        )

    batch = run_batch(rig.stranger, [{"custom_id": "a", "body": follow_up}], RESPONSES)
    [line] = read_file(rig.stranger, batch.error_file_id)
    assert line["error"]["code"] == "previous_response_not_found"
    with pytest.raises(openai.NotFoundError):
        rig.owner.files.content(batch.error_file_id)


def test_a_cached_prefix_is_a_tenants_own(rig):
    body = {"model": MODEL, "prompt": "the old mill by the river " * 12, "max_tokens": 1}

    def cached_tokens(client):
        return client.completions.create(**body).usage.prompt_tokens_details.cached_tokens

    assert cached_tokens(rig.owner) == 0 < cached_tokens(rig.owner)
    batch = run_batch(rig.stranger, [{"custom_id": "a", "body": body}], COMPLETIONS)
    assert batch.request_counts.completed == 1
    assert batch.usage.input_tokens_details.cached_tokens == 0
    body["prompt"] = "a red stone in the garden " * 12
    assert (cached_tokens(rig.owner), cached_tokens(rig.stranger)) == (0, 0)
