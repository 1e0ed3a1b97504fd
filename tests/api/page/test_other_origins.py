"""Pages of other origins, and our own behind a proxy, in headless Chromium."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect
from pydantic import ValidationError

from harness.fleet import Fleet
from harness.scripted import script_text
from harness.waiting import wait_for
from tests.clients.recipes import recipe
from tokenmill.settings import ApiSettings

ASKED = {"prompt": "Hi", "max_tokens": 2}
FETCH = """async ([url, options]) => {
  const reply = await fetch(url, options);
  const headers = Object.fromEntries(reply.headers);
  return { status: reply.status, headers, text: await reply.text() };
}"""
LISTEN = """(url) => {
  window.seen = [];
  new EventSource(url).onmessage = ({ lastEventId, data }) =>
    seen.push([lastEventId, JSON.parse(data).error?.code ?? null]);
}"""
WITHOUT_PREFLIGHT = """async ([api, jobId]) => {
  const json = JSON.stringify({ prompt: "Hi", max_tokens: 2 });
  const upload = new FormData();
  upload.set("file", new File([json], "a"));
  upload.set("purpose", "batch");
  const typed = (type) => new Blob([json], { type });
  const posts = [
    ...["", "text/plain;application/json", "application/x-www-form-urlencoded"].map(
      (type) => ["completions", typed(type)]),
    ["files", upload],
    [`jobs/${jobId}/cancel`, null],
  ];
  for (const [path, body] of posts) {
    await fetch(`${api}/v1/${path}`, { method: "POST", mode: "no-cors", body });
  }
}"""


class Site(BaseHTTPRequestHandler):
    """An empty page, and under /mill/ a proxy that rewrites Host."""

    def do_GET(self):
        reply = httpx.Response(200, html="<title>An app</title>")
        if self.path.startswith("/mill/"):
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            path = self.path.removeprefix("/mill")
            reply = self.server.api.http.request(self.command, path, headers=headers, content=body)
        self.send_response(reply.status_code)
        self.send_header("content-type", reply.headers["content-type"])
        self.end_headers()
        self.wfile.write(reply.content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def rig(tmp_path_factory, scripted):
    folder = tmp_path_factory.mktemp("origins")
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Site) as site,
        Fleet(folder, scripted.card, redis_url=scripted.redis_url) as fleet,
    ):
        listed, foreign = (f"http://{name}.test:{site.server_port}" for name in ("app", "other"))
        keyed = fleet.start_api(allow_origin=[listed], api_keys=["app:sesame"], wait=False)
        site.api = fleet.start_api(allow_origin=[listed.upper() + "/"])
        wait_for(keyed.answers)
        threading.Thread(target=site.serve_forever, args=[0.02]).start()
        yield SimpleNamespace(open=site.api, keyed=keyed, listed=listed, foreign=foreign)
        site.shutdown()


@pytest.fixture(scope="module")
def page(browser):
    return browser.new_page()


def post(page, url, body, **headers):
    text = httpx.Request("POST", url, json=body).content.decode()
    headers = {"content-type": "application/json", "x-stainless-lang": "js", **headers}
    return page.evaluate(FETCH, [url, {"method": "POST", "headers": headers, "body": text}])


def test_a_listed_page_reads_streams_errors_and_headers(page, rig, scripted):
    page.goto(rig.listed)
    url = f"{rig.keyed.url}/v1/completions"
    stream = post(page, url, ASKED | {"stream": True}, authorization="Bearer sesame")
    assert stream["text"].endswith("data: [DONE]\n\n")
    assert {"x-job-id", "x-request-id", "request-id"} <= stream["headers"].keys()
    assert post(page, url, ASKED)["status"] == 401

    # A job whose record is damaged stands for any fault of the server's.
    job_id = stream["headers"]["x-job-id"]
    scripted.store.client.hset(f"tokenmill:{{{scripted.pool}}}:job:{job_id}", "view", "{")
    options = {"headers": {"x-api-key": "sesame"}}
    fault = page.evaluate(FETCH, [f"{rig.keyed.url}/v1/jobs/{job_id}", options])
    assert fault["status"] == 500
    assert wait_for(lambda: fault["headers"]["x-request-id"] in rig.keyed.log, "the id in the log")


def test_the_manuals_recipe_runs_in_a_listed_page(page, rig):
    page.goto(rig.listed)
    code = recipe("A web page", rig.open.url).replace("Hello", script_text("Hello, page"))
    assert (
        page.evaluate(f"async () => {{{code.replace('console.log', 'return ')}}}") == "Hello, page"
    )


@pytest.mark.parametrize("host", ["127.0.0.1", "mill.test"])
def test_a_foreign_page_changes_nothing_on_a_server_without_keys(page, rig, host):
    endless = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True}
    http, url = rig.open.http, f"http://{host}:{rig.open.port}"
    job_id = http.post("/v1/jobs", json={"url": "/v1/completions", "body": endless}).json()["id"]
    statuses = []

    def note(response):
        if response.request.method == "POST":
            statuses.append(response.status)

    page.on("response", note)
    page.goto(rig.foreign)
    page.evaluate(WITHOUT_PREFLIGHT, [url, job_id])
    with pytest.raises(Exception, match="Failed to fetch"):
        post(page, f"{url}/v1/completions", ASKED)
    [newest] = http.get("/v1/jobs?limit=1").json()["data"]
    assert statuses == [403] * 5 and newest["id"] == job_id and newest["status"] != "cancelled"

    page.goto(rig.listed)
    page.evaluate(WITHOUT_PREFLIGHT, [url, job_id])
    page.goto(f"{url}/health")
    page.evaluate(WITHOUT_PREFLIGHT, [url, job_id])
    page.remove_listener("response", note)
    assert statuses[5:] == [200] * 10


def test_the_status_page_works_behind_a_proxy(page, rig):
    page.goto(f"{rig.foreign}/mill/")
    page.fill("#prompt", script_text("Through the proxy"))
    page.press("#prompt", "Control+Enter")
    expect(page.locator("#reply")).to_have_text("Through the proxy")


@pytest.mark.slow
def test_swagger_ui_calls_the_api_through_a_proxy(page, rig):
    page.goto(f"{rig.foreign}/mill/docs#/system/health_health_get")
    page.click(".try-out__btn")
    page.click(".execute")
    expect(page.locator(".live-responses-table")).to_contain_text('"status": "ok"')


def test_an_event_source_keeps_its_last_id_through_a_keep_alive_and_a_stop(page, rig, fleet):
    api = fleet.start_api(allow_origin=["*"], keep_alive_seconds=0.01, drain_seconds=0)
    job_id = fleet.submit({"messages": [{"role": "user", "content": "Hi"}]}, "/v1/chat/completions")
    url = f"{api.url}/v1/jobs/{job_id}/events"
    page.goto(rig.foreign)
    page.evaluate(LISTEN, url)
    page.wait_for_function("() => seen.length === 1")
    with api.http.stream("GET", url) as later:  # once this has had one, so has the page
        assert ": keep-alive" in later.iter_lines()
    api.terminate()
    page.wait_for_function("() => seen.length === 2")
    assert page.evaluate("seen") == [["0", None], ["0", "front_end_stopping"]]


def test_a_preflight_needs_no_key_and_may_come_from_a_public_page(rig):
    headers = {
        "origin": rig.listed,
        "access-control-request-method": "DELETE",
        "access-control-request-headers": "anthropic-version,x-api-key",
        "access-control-request-private-network": "true",
    }
    reply = rig.keyed.http.options("/v1/files/a", headers=headers)
    assert reply.is_success and reply.headers["access-control-allow-private-network"] == "true"
    assert reply.headers["access-control-allow-headers"] == "anthropic-version,x-api-key"


def test_origins_are_read_as_browsers_write_them(monkeypatch):
    given = "HTTPS://App.Example:443/, http://[::1]:80,http://bücher.test:3000,tauri://localhost,*"
    monkeypatch.setenv("TOKENMILL_ALLOW_ORIGIN", given)
    assert ApiSettings().allow_origin == [
        *("https://app.example", "http://[::1]", "http://xn--bcher-kva.test:3000"),
        *("tauri://localhost", "*"),
    ]


@pytest.mark.parametrize(
    "origin", ["localhost:3000", "https://a.test/app", "https://*.a.test", "null", "http://a:99999"]
)
def test_what_is_no_origin_is_refused(origin):
    with pytest.raises(ValidationError, match="SCHEME://HOST"):
        ApiSettings(allow_origin=[origin])
