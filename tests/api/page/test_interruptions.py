"""The playground while workers, front ends and the store come and go."""

import re

import pytest
from playwright.sync_api import expect

from harness.fleet import Fleet, read_events
from harness.waiting import wait_for
from tests.api.page.rig import (
    ENDLESS,
    expect_more_tokens,
    fact,
    row_of,
    send,
    send_endless,
    watched_page,
)

# For the reasons that are shown only for a while.
NOTE_REASONS = """() => {
  const waiting = document.getElementById("waiting");
  window.said = [];
  new MutationObserver(() => said.push(waiting.textContent)).observe(waiting, { childList: true });
}"""


@pytest.fixture(scope="module")
def served(tmp_path_factory, card):
    """Its worker runs one job at a time. A test leaves a front end running."""
    with Fleet(tmp_path_factory.mktemp("interrupted"), card) as fleet:
        fleet.start_api(drain_seconds=0)
        fleet.join_worker(step_seconds=0.02, max_batch=1)
        yield fleet


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page


def job_ids(fleet):
    return [job["id"] for job in fleet.http.get("/v1/jobs?limit=100").json()["data"]]


def expect_the_jobs_tokens(page, fleet, job_id):
    """Ends the job from outside, so that the page reads all of it."""
    expect_more_tokens(page)
    expect(page.locator("#waiting")).to_be_empty()
    fleet.http.post(f"/v1/jobs/{job_id}/cancel")
    expect(page.locator("#problem")).to_contain_text("cancelled")
    *chunks, _error, _done = (
        data for _, data in read_events(fleet.http.get(f"/v1/jobs/{job_id}/events"))
    )
    logprobs = filter(None, (chunk["choices"][0].get("logprobs") for chunk in chunks))
    tokens = [bytes(token["bytes"]) for each in logprobs for token in each["content"]]
    assert page.text_content("#reply") == b"".join(tokens).decode(errors="replace")
    assert page.text_content("#timing").startswith(f"{len(tokens):,} tokens")


@pytest.mark.slow
def test_it_says_what_a_reply_waits_for_in_a_cold_start_and_a_failover(page, fleet):
    page.goto(fleet.start_api().url)
    waiting = page.locator("#waiting")
    job_id = send_endless(page)
    expect(waiting).to_have_text(
        "Waiting for a worker to start. No worker of this model is running."
    )
    first = fleet.start_worker(step_seconds=0.02, lease_seconds=4)
    expect_more_tokens(page)
    name = fleet.job(job_id)["worker"]
    page.evaluate(NOTE_REASONS)

    first.kill()
    expect(waiting).to_contain_text("has lost its worker, and is waiting for a worker to start")
    said = page.evaluate("said")
    assert any(f"worker {name}, which has gone quiet" in each for each in said), said
    fleet.start_worker(step_seconds=0.02)
    expect_the_jobs_tokens(page, fleet, job_id)
    row_of(page, job_id).click()
    expect(fact(page, "Attempts")).to_have_text(re.compile("^[2-9]$"))


def test_it_says_that_the_workers_are_busy(page, served):
    asked = {"json": ENDLESS | {"stream": True}, "headers": {"idempotency-key": "ahead"}}
    with served.http.stream("POST", "/v1/completions", **asked) as reply:
        ahead = reply.headers["x-job-id"]  # interactive, since a background job would make way
    served.wait_for_tokens(ahead)
    page.goto(served.api.url)
    send(page, "anything", max_tokens=2, wait=False)
    expect(page.locator("#waiting")).to_have_text("Waiting for a worker to have room.")
    row_of(page, ahead).click()
    page.get_by_role("button", name="Cancel job").dblclick()
    expect(page.locator("#timing")).to_contain_text("2 tokens")
    expect(page.locator("#waiting")).to_be_empty()


def test_a_reply_resumes_after_its_front_end_stops_and_after_it_dies(page, served):
    page.goto(served.api.url)
    before = job_ids(served)
    job_id = send_endless(page)
    for end in ("terminate", "kill"):
        expect_more_tokens(page)
        getattr(served.api, end)()
        served.api.wait()
        expect(page.locator("#waiting")).to_contain_text("the server, which is not answering")
        expect(page.locator("#health")).to_have_text("The server is not answering")
        served.start_api(port=served.api.port, drain_seconds=0)
    expect_the_jobs_tokens(page, served, job_id)
    assert job_ids(served) == [job_id, *before]


@pytest.mark.slow
def test_a_connection_that_goes_silent_is_replaced(page, served):
    page.clock.install()
    page.goto(served.api.url)
    job_id = send_endless(page)
    expect_more_tokens(page)
    served.api.freeze()
    expect(page.locator("#waiting")).to_contain_text("Waiting for")
    with page.expect_request("**/events"):
        page.clock.fast_forward(31_000)
    served.api.thaw()
    expect_the_jobs_tokens(page, served, job_id)


def test_stop_cancels_the_job_once_the_server_is_back(page, served):
    page.goto(served.api.url)
    job_id = send_endless(page)
    expect_more_tokens(page)
    served.api.kill()
    page.click("#stop")
    expect(page.locator("#send")).to_be_enabled()
    served.start_api(port=served.api.port, drain_seconds=0)
    served.wait_for_status(job_id, "cancelled")
    assert page.text_content("#problem") == ""


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_request_whose_answer_is_lost_makes_one_job(page, served, is_stopped):
    page.goto(served.api.url)
    before, held = job_ids(served), []
    page.route("**/chat/completions", lambda route: held.append(route), times=1)
    send(page, "anything", max_tokens=8000, wait=False)
    expect(page.locator("#waiting")).to_have_text("Waiting for the server to accept the request.")
    [route] = held
    asked = {"headers": route.request.headers, "content": route.request.post_data}
    with served.http.stream("POST", route.request.url, **asked) as reply:
        job_id = reply.headers["x-job-id"]
    if is_stopped:
        page.click("#stop")
        expect(row_of(page, job_id)).to_contain_text("cancelled")
    else:
        route.abort("connectionreset")
        expect_the_jobs_tokens(page, served, job_id)
    assert job_ids(served) == [job_id, *before]


@pytest.mark.slow
def test_it_says_that_the_store_is_away(page, served):
    page.goto(served.api.url)
    job_id = send_endless(page)
    expect_more_tokens(page)
    served.store.kill()
    expect(page.locator("#waiting")).to_contain_text("The store is not reachable")
    served.store.start()
    wait_for(lambda: served.http.get("/ready").is_success, "the store")
    expect_the_jobs_tokens(page, served, job_id)
