"""/docs and /redoc in headless Chromium, with no host but the front end."""

import pytest
from playwright.sync_api import expect

from harness import MODEL
from harness.fleet import Fleet
from harness.scripted import script_text


@pytest.fixture(scope="module")
def api(tmp_path_factory, scripted):
    folder = tmp_path_factory.mktemp("reference")
    with Fleet(folder, scripted.card, redis_url=scripted.redis_url) as fleet:
        yield fleet.start_api(api_keys=["reader:sesame"])


@pytest.fixture
def page(browser, api):
    """A request to another host is stopped, and fails the test, as does a script error."""
    faults = []

    def refuse(route):
        faults.append(route.request.url)
        route.abort()

    with browser.new_page() as page:
        page.route(lambda url: not url.startswith((api.url, "blob:")), refuse)
        page.on("pageerror", lambda error: faults.append(error))
        yield page
    assert not faults


def test_swagger_ui_calls_the_api_once_it_is_given_a_key(page, api):
    page.goto(f"{api.url}/docs")
    operation = page.locator(".opblock", has=page.locator("[data-path='/v1/chat/completions']"))
    operation.locator(".opblock-summary-control").click()
    operation.locator(".try-out__btn").click()
    body = operation.locator("textarea")
    example = body.input_value()
    body.fill(example.replace("Hello", script_text("Hello, reader")))
    operation.locator(".execute").click()
    answer = operation.locator(".live-responses-table")
    expect(answer).to_contain_text("invalid_api_key")

    page.click("button:has-text('Authorize')")
    page.fill(".modal-ux input", "sesame")
    page.press(".modal-ux input", "Enter")
    page.click(".modal-ux .btn-done")
    operation.locator(".execute").click()
    expect(answer).to_contain_text('"content": "Hello, reader"')
    expect(answer).to_contain_text(MODEL)
    expect(page.locator(".errors-wrapper")).to_have_count(0)


def test_redoc_shows_the_api(page, api):
    page.goto(f"{api.url}/redoc")
    expect(page.locator("h2", has_text="List Jobs")).to_be_visible()


def test_the_document_asks_for_a_key_where_the_server_does(api):
    for path, operations in api.http.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            is_refused = api.http.request(method, path).status_code == 401
            assert operation.get("security") == ([{"bearer": []}] if is_refused else None), path


def test_every_example_is_a_valid_request(api):
    paths = api.http.get("/openapi.json").json()["paths"]
    bodies = {path: paths[path].get("post", {}).get("requestBody", {}) for path in paths}
    examples = {
        path: content["example"]
        for path, body in bodies.items()
        for content in body.get("content", {}).values()
        if "example" in content
    }
    assert len(examples) >= 5
    for path, example in examples.items():
        reply = api.http.post(path, json=example, headers={"authorization": "Bearer sesame"})
        # This server's model only generates, which is checked after the body.
        is_for_another = (
            path in ("/v1/embeddings", "/v1/rerank") and "unsupported_task" in reply.text
        )
        assert reply.is_success or is_for_another, (path, reply.text)


def test_only_the_viewers_own_files_are_served(api):
    assert api.http.get("/docs", params={"file": "../core.py"}).status_code == 400
