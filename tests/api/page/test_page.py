"""The status page in headless Chromium, against a real front end."""

import re

import pytest
from playwright.sync_api import expect

from harness import MODEL
from harness.fleet import Fleet
from harness.scripted import RAISE, script, script_text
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
from tests.support import APPLE, GARDEN

DURATION = re.compile(r"^[\d.]+ m?s$")


@pytest.fixture(scope="module")
def served(tmp_path_factory, card, browser):
    """Even its model's name is markup."""
    with Fleet(tmp_path_factory.mktemp("served"), card) as fleet:
        fleet.model = f"{MODEL}<b>={card.folder}"
        fleet.start_api()
        fleet.start_worker(step_seconds=0.005)
        yield fleet


@pytest.fixture
def page(browser, served):
    with watched_page(browser) as page:
        page.goto(served.api.url)
        expect(page.locator("#health")).to_have_text("Serving")
        yield page


def newest_job(served):
    return served.http.get("/v1/jobs?limit=1").json()["first_id"]


def test_markup_in_a_prompt_a_reply_and_a_name_stays_text(page):
    send(page, MARKUP + script_text(MARKUP))
    assert page.text_content("#reply") == MARKUP
    page.hover(".token >> nth=0")
    expect(page.locator("#alternatives .drawn")).to_contain_text("<")
    expect(page.locator("#workers")).to_contain_text("Instruct<b>")
    expect(page.locator("#jobs tr").first).to_contain_text("completed")
    assert page.locator("img, td b, #reply :not(.token)").count() == 0


def test_the_policy_refuses_markup_and_other_scripts(browser, served):
    policy = served.apis[0].http.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    page = browser.new_page()
    page.goto(served.apis[0].url)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("() => { document.body.innerHTML = '<b>x</b>' }")
    page.close()


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_the_tokens_of_one_character_are_shown_as_one(page, endpoint):
    send(page, script([APPLE, 10813, 116, 228, GARDEN]), endpoint=endpoint)
    assert page.locator(".token").all_text_contents() == [" apple", "🦊", " garden", ""]
    page.hover(".token >> nth=1")
    drawn = page.locator("#alternatives .drawn .name")
    expect(drawn).to_have_text([r"\xf0\x9f", r"\xa6", r"\x8a"])
    assert page.locator("#alternatives tr").count() == 3 * 5
    page.mouse.move(0, 0)
    page.press("#reply", "ArrowRight")
    expect(drawn).to_have_text(["·apple"])


def test_colour_follows_probability(page):
    def colours():
        style = "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
        return set(page.eval_on_selector_all(".token", style))

    send(page, script([APPLE, GARDEN]))
    [certain] = colours()
    send(page, "anything", max_tokens=20)
    assert len(colours() - {certain}) > 3


def test_a_running_job_shows_in_the_charts_and_stop_cancels_it(page):
    send(page, "anything", max_tokens=8000, wait=False)
    expect(page.locator("#jobs-chart b").first).to_have_text("1")
    expect(page.locator("#tokens-chart b")).to_have_text(re.compile("[1-9]"))
    expect(page.locator("#tokens-chart .line")).to_have_attribute("d", re.compile(r"L0,0\.\d+$"))
    page.click("#stop")
    expect(page.locator("#jobs tr").first).to_contain_text("cancelled")
    assert page.text_content("#problem") == ""


def test_a_burst_of_tokens_is_not_laid_out_one_by_one(page):
    """That takes quadratic time, and a page that falls behind its stream never recovers."""
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable")

    def layouts():
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return next(each["value"] for each in metrics if each["name"] == "LayoutCount")

    before = layouts()
    page.route("**/chat/completions", lambda route: route.fulfill(response=route.fetch()), times=1)
    send(page, "anything", max_tokens=300)
    assert layouts() - before < 150
    assert page.locator(".token").count() > 150
    devtools.detach()


def test_a_refusal_and_a_failure_in_mid_stream_are_shown(page):
    send(page, "1" * 9000)
    assert "8192" in page.text_content("#problem")
    send(page, RAISE)
    assert page.text_content("#problem") and "8192" not in page.text_content("#problem")


def test_it_fits_a_phone_and_follows_the_colour_scheme(page):
    page.set_viewport_size({"width": 340, "height": 700})
    send(page, RAISE)
    page.click(".job:has-text('failed') >> nth=0")
    expect(fact(page, "Error")).to_be_visible()
    assert page_width(page) <= 340
    backgrounds = set()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("() => getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_a_double_click_sends_once_and_stops_once(page, served):
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    page.fill("#prompt", "anything")
    page.fill("#max-tokens", "8000")
    page.dblclick("#send")
    expect_more_tokens(page)
    job_id = newest_job(served)
    page.dblclick("#stop")
    expect(row_of(page, job_id)).to_contain_text("cancelled")
    expect(page.locator("#timing")).to_contain_text("stopped")
    assert page.locator(".token").count() > 3

    # A short reply may be over before the second click.
    page.fill("#prompt", script([APPLE]))
    page.click("#send")
    expect(page.locator("#reply[aria-busy=false]")).to_have_text("apple")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(row_of(page, newest_job(served))).to_contain_text("completed")
    assert [url.rpartition("/")[2] for url in posts] == ["completions", "cancel", "completions"]


def test_leaving_the_page_cancels_its_reply(page, served):
    job_id = send_endless(page)
    expect_more_tokens(page)
    page.reload()
    served.wait_for_status(job_id, "cancelled")


def test_a_row_opens_to_its_timings_attempts_and_error(page, served):
    failed = served.finish(served.submit({"prompt": RAISE}))
    row_of(page, failed["id"]).click()
    expect(fact(page, "Error")).to_have_text("{code}: {message}".format(**failed["error"]))
    expect(fact(page, "Attempts")).to_have_text(str(failed["attempts"]))
    expect(fact(page, "Started after")).to_have_text(DURATION)
    expect(fact(page, "First token after")).to_have_text("\N{EN DASH}")
    expect(fact(page, "Ended after")).to_have_text(DURATION)
    expect(fact(page, "Model")).to_have_text(f"{MODEL}<b>")
    expect(page.get_by_role("button", name="Cancel job")).to_be_hidden()
    assert not re.search("undefined|null|NaN", page.text_content("#jobs"))
    row_of(page, failed["id"]).click()
    expect(page.locator(".details")).to_have_count(0)


def test_an_open_row_outlasts_the_list_and_is_cancelled_by_keyboard(page, served):
    job_id = served.submit(ENDLESS)
    toggle = row_of(page, job_id).get_by_role("button")
    toggle.press("Enter")
    page.keyboard.press("Tab")
    newer = [served.submit({"prompt": "Hi", "max_tokens": 1}) for _ in range(8)]
    expect(page.locator(".toggle")).to_have_text([*sorted(newer, reverse=True), job_id])
    tokens = fact(page, "Tokens")
    expect(tokens).not_to_have_text(tokens.text_content())
    expect(page.get_by_role("button", name="Cancel job")).to_be_focused()

    page.keyboard.press("Space")
    expect(fact(page, "Error")).to_contain_text("cancelled")
    assert served.job(job_id)["status"] == "cancelled"
    expect(toggle).to_be_focused()
    page.keyboard.press("Enter")
    expect(toggle).to_have_attribute("aria-expanded", "false")
    page.focus("#prompt")
    expect(toggle).to_have_count(0)
