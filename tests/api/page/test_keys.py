"""The status page under tenants' keys and an admin's, which come and go while it is open."""

from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from harness import MODEL
from harness.fleet import Fleet
from harness.scripted import RAISE, script_text
from tests.api.page.rig import (
    ENDLESS,
    MARKUP,
    expect_more_tokens,
    fact,
    page_width,
    row_of,
    send,
    send_endless,
    watched_page,
)

NAME = f"{MODEL}<b>"
LONG_TENANT = "t" * 64
NOTE_JOBS = """() => {
  const jobs = document.getElementById("jobs");
  window.shown = jobs.textContent;
  new MutationObserver(() => (shown += jobs.textContent)).observe(jobs, { childList: true });
}"""


@pytest.fixture(scope="module")
def served(tmp_path_factory, card):
    """Its `http` is the admin's."""
    with Fleet(tmp_path_factory.mktemp("keyed"), card) as fleet:
        fleet.model = f"{NAME}={card.folder}"
        fleet.start_worker(step_seconds=0.01, wait=False)
        fleet.start_api(api_keys=["acme:sesame"], admin_keys=["root"])
        fleet.http.headers["authorization"] = "Bearer root"
        yield fleet


@pytest.fixture
def page(browser, served):
    with watched_page(browser) as page:
        page.goto(served.api.url)
        yield page


def add_key(fleet, tenant):
    return fleet.http.post("/v1/admin/keys", json={"tenant": tenant}).raise_for_status().json()


def submit_as(fleet, key, body, **fields):
    job = {"url": "/v1/completions", "body": body | {"model": NAME}, **fields}
    reply = fleet.http.post("/v1/jobs", json=job, headers={"authorization": f"Bearer {key}"})
    return reply.raise_for_status().json()["id"]


def job_of_anyone(fleet, job_id):
    """Once it has ended."""
    return fleet.http.get(f"/v1/admin/jobs/{job_id}?wait=30").json()


def enter(page, key, owner=None):
    page.locator("#key").fill(key)
    page.press("#key", "Enter")
    if owner:
        expect(page.locator("#key-owner")).to_have_text(owner)
        expect(page.locator("#model option").first).to_be_attached()


def expect_nothing_of_a_tenants(page):
    for part in ("#reply", "#timing", "#problem", "#waiting", "#alternatives", "#usage"):
        expect(page.locator(part)).to_be_empty()
    expect(page.locator("#prompt")).to_have_value("")
    expect(page.locator(".job, .details")).to_have_count(0)
    expect(page.locator("#usage-card")).to_be_hidden()


def test_it_asks_for_a_key_says_whose_it_is_and_forgets_it(page):
    for wrong in ("wrong", "雪"):
        enter(page, wrong)
        expect(page.locator("#key-problem")).to_have_text("That key was not accepted.")
    enter(page, " sesame ", "Key of acme")
    page.reload()
    expect(page.locator("#key-owner")).to_have_text("Key of acme")
    send(page, script_text("Ours"))
    expect(page.locator(".job").first).to_contain_text("completed")
    assert page.text_content("#reply") == "Ours" and page.is_hidden("#usage-card")

    page.press("#forget-key", "Enter")
    expect(page.locator("#key-title")).to_have_text("This server needs an API key")
    expect_nothing_of_a_tenants(page)
    assert page.evaluate("sessionStorage.length") == 0
    page.keyboard.press("Escape")
    for _ in range(2):
        page.wait_for_event("response", lambda reply: reply.status == 401)
    assert page.is_hidden("#key-dialog") and page.is_hidden("#forget-key")


def test_another_key_clears_the_page_and_cancels_its_reply(page, served):
    enter(page, "sesame", "Key of acme")
    job_id = send_endless(page)
    row_of(page, job_id).click()
    page.hover(".token >> nth=0")
    page.click("#change-key")
    enter(page, "wrong")
    expect(page.locator("#key-problem")).to_have_text("That key was not accepted.")
    expect_more_tokens(page)

    late = []  # a poll of acme's, to be answered after the change
    page.route("**/v1/jobs?*", lambda route: late.append(route), times=1)
    while not late:
        page.wait_for_timeout(20)
    enter(page, add_key(served, "globex")["key"])
    expect(page.locator("#key-dialog")).to_be_hidden()
    page.evaluate(NOTE_JOBS)
    late[0].continue_()
    expect(page.locator("#key-owner")).to_have_text("Key of globex")
    expect(page.locator("#jobs")).to_have_text("No jobs yet.")
    assert job_id not in page.evaluate("shown")
    assert job_of_anyone(served, job_id)["status"] == "cancelled"
    expect_nothing_of_a_tenants(page)


def test_a_revoked_key_clears_the_page(page, served):
    added = add_key(served, "leaver")
    enter(page, added["key"], "Key of leaver")
    send(page, script_text("Ours"))
    expect(page.locator(".job")).to_have_count(1)
    served.http.delete(f"/v1/admin/keys/{added['id']}").raise_for_status()
    expect(page.locator("#key-problem")).to_have_text("The key in this tab no longer works.")
    expect(page.locator("#key-owner")).to_have_text("Key refused")
    expect_nothing_of_a_tenants(page)


def test_an_open_server_takes_an_admin_key_and_may_close(page, fleet):
    page.goto(fleet.start_api(admin_keys=["root"]).url)
    page.click("#change-key")
    enter(page, "wrong")
    expect(page.locator("#key-problem")).to_contain_text("not an admin key")
    enter(page, "root", "Admin key")
    expect(page.locator("#usage")).to_have_text("Nothing was used in this period.")
    page.click("#forget-key")
    expect(page.locator("#jobs")).to_have_text("No jobs yet.")
    assert page.is_hidden("#usage-card") and page.is_hidden("#key-dialog")

    page.fill("#prompt", "A draft")
    fleet.http.headers["authorization"] = "Bearer root"
    enter(page, add_key(fleet, "first")["key"], "Key of first")
    expect(page.locator("#prompt")).to_have_value("A draft")


def test_an_admin_sees_and_cancels_every_tenants_jobs(page, served):
    key = add_key(served, LONG_TENANT)["key"]
    failed = submit_as(served, "sesame", {"prompt": RAISE})
    running = submit_as(served, key, ENDLESS, metadata={"<b>": MARKUP})
    enter(page, "root", "Admin key")
    expect(row_of(page, failed).locator(".tenant")).to_have_text("acme", use_inner_text=True)
    page.select_option("#job-status", "in_progress")
    expect(page.locator(".toggle")).to_have_text([running])

    row_of(page, running).click()
    expect(fact(page, "Tenant")).to_have_text(LONG_TENANT)
    expect(fact(page, "Metadata")).to_have_text(f"<b>: {MARKUP}")
    page.get_by_role("button", name="Cancel job").click()
    expect(row_of(page, running)).to_contain_text("cancelled")
    assert job_of_anyone(served, running)["status"] == "cancelled"
    for width in (340, 660, 1160):
        page.set_viewport_size({"width": width, "height": 700})
        assert page_width(page) <= width


def test_an_admin_sees_usage_for_a_period(page, served):
    key = add_key(served, "counted")["key"]
    bodies = [{"prompt": [7] * length, "max_tokens": 3} for length in (1200, 1201)]
    usages = [job_of_anyone(served, submit_as(served, key, body))["result"] for body in bodies]
    cached = sum(each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in usages)
    page.clock.set_fixed_time(datetime.now(UTC) + timedelta(days=3))
    enter(page, "root", "Admin key")
    cells = page.locator("#usage tr", has_text="counted").locator("td")
    expect(cells).to_have_text([f"counted{NAME}", "2", "2,401", f"{cached:,}", "6"])
    page.select_option("#usage-days", "1")
    expect(page.locator("#usage")).to_have_text("Nothing was used in this period.")

    job_of_anyone(served, submit_as(served, "sesame", bodies[0]))
    page.select_option("#usage-days", "30")
    requests = sum(each["requests"] for each in served.http.get("/v1/admin/usage").json()["data"])
    expect(page.locator("#usage-total td").nth(1)).to_have_text(str(requests))


def test_the_list_of_models_follows_the_server_and_keeps_the_choice(page, served):
    def add(name):
        model = f"{name}={served.card.folder}"
        served.http.post("/v1/admin/models", json={"model": model}).raise_for_status()

    enter(page, "sesame", "Key of acme")
    options = page.locator("#model option")
    add("chosen")
    page.select_option("#model", "chosen")
    add("passing")
    expect(options).to_have_count(3)
    expect(page.locator("#queues")).to_contain_text("passing")
    served.http.delete("/v1/admin/models/passing").raise_for_status()
    expect(options).to_have_text([NAME, "chosen"])
    expect(page.locator("#model")).to_have_value("chosen")
    served.http.delete("/v1/admin/models/chosen").raise_for_status()
    expect(page.locator("#model")).to_have_value(NAME)
