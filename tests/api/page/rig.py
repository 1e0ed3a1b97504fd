"""What a user does on the status page, and a watch on what the page must never do."""

from contextlib import contextmanager

from playwright.sync_api import expect

from harness.waiting import PATIENCE_SECONDS

MARKUP = "<img src=x onerror=alert(1)></div><script>alert(2)</script>&amp;"
ENDLESS = {"prompt": "Hi", "max_tokens": 8000, "ignore_eos": True}


@contextmanager
def watched_page(browser):
    """Any script error, refusal by the policy or request to another host fails the test."""
    faults = []

    def on_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    def on_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "data:")):
            faults.append(request.url)

    with browser.new_page(viewport={"width": 1280, "height": 900}) as page:
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.on("console", on_console)
        page.on("request", on_request)
        page.on("pageerror", lambda error: faults.append(error))
        yield page
    assert not faults


def send(page, prompt, *, endpoint="chat", max_tokens=64, wait=True):
    page.fill("#prompt", prompt)
    page.select_option("#endpoint", endpoint)
    page.fill("#max-tokens", str(max_tokens))
    page.press("#prompt", "Control+Enter")
    if wait:
        expect(page.locator("#reply")).to_have_attribute("aria-busy", "false")


def send_endless(page, **options):
    """Returns the job's id."""
    with page.expect_response(lambda reply: reply.request.method == "POST") as answer:
        send(page, "anything", max_tokens=8000, wait=False, **options)
    return answer.value.headers["x-job-id"]


def expect_more_tokens(page):
    tokens = page.locator(".token")
    expect(tokens.nth(tokens.count() + 3)).to_be_attached()


def row_of(page, job_id):
    return page.locator(".job", has_text=job_id)


def fact(page, name):
    """Of the one open row."""
    return page.locator(f".details dt:text-is('{name}') + dd")


def page_width(page):
    return page.evaluate("() => document.documentElement.scrollWidth")
