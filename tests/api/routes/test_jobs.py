"""/v1/jobs and idempotency keys."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness import MODEL
from harness.fleet import read_events
from harness.scripted import script_text

SAY = script_text("One two three four five.")
BODIES = {
    "/v1/completions": {"prompt": SAY},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": SAY}]},
    "/v1/responses": {"input": SAY},
}


def events_of(fleet, job_id, **headers):
    with fleet.http.stream("GET", f"/v1/jobs/{job_id}/events", headers=headers) as response:
        return list(read_events(response))


@pytest.mark.parametrize("url", BODIES)
def test_a_job_gives_its_endpoints_usual_body(scripted, url):
    job = scripted.finish(scripted.submit(BODIES[url], url))
    direct = scripted.http.post(url, json=BODIES[url]).json()
    assert job["result"].keys() == direct.keys()
    assert "One two three four five." in str(job["result"])
    assert (job["status"], job["attempts"], job["error"]) == ("completed", 1, None)
    assert job["progress"] == {"generated_tokens": 7, "finished_choices": 1, "choices": 1}
    names = ["created_at", "started_at", "first_token_at", "ended_at", "retained_until"]
    assert [job[name] for name in names] == sorted(job[name] for name in names)


@pytest.mark.parametrize("url", BODIES)
def test_events_resume_after_any_id(scripted, url):
    job_id = scripted.submit(BODIES[url], url)
    live = events_of(scripted, job_id)
    assert [event_id for event_id, _ in live] == list(range(len(live)))
    for last in range(len(live) + 1):
        assert events_of(scripted, job_id, **{"Last-Event-ID": str(last)}) == live[last + 1 :]


def test_a_worker_that_finished_before_anyone_listened_loses_no_token(scripted):
    job = scripted.finish(scripted.submit({"prompt": "Go", "max_tokens": 700}))
    chunks = [data for _, data in events_of(scripted, job["id"])[:-1]]
    assert "".join(c["choices"][0]["text"] for c in chunks) == job["result"]["choices"][0]["text"]


def test_listing_pages_through_every_model_newest_first(fleet, card):
    fleet.start_api(model=[fleet.model, f"second={card.folder}"])
    job_ids = [fleet.submit({"model": name, "prompt": "Hi"}) for name in [MODEL, "second"] * 3]
    first = fleet.http.get("/v1/jobs", params={"limit": 4}).json()
    rest = fleet.http.get("/v1/jobs", params={"limit": 4, "after": first["last_id"]}).json()
    assert [job["id"] for job in first["data"] + rest["data"]] == job_ids[::-1]
    assert (first["has_more"], rest["has_more"]) == (True, False)

    fleet.start_worker(model=f"second={card.folder}")
    assert [fleet.finish(job_id)["status"] for job_id in job_ids[1::2]] == ["completed"] * 3
    assert [fleet.job(job_id, wait=0.05)["status"] for job_id in job_ids[::2]] == ["queued"] * 3
    unnamed = fleet.http.post("/v1/completions", json={"prompt": "Hi"})
    assert (unnamed.status_code, unnamed.json()["error"]["param"]) == (400, "model")


def test_a_cancelled_job_ends_its_stream_with_an_error(scripted):
    job_id = scripted.submit({"prompt": "Go", "max_tokens": 8000, "n": 8})
    assert scripted.http.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "cancelled"
    assert events_of(scripted, job_id)[-2][1]["error"]["code"] == "cancelled"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"url": "/v1/moderations", "body": {}}, "url"),
        ({"url": "/v1/completions"}, "body"),
        ({"url": "/v1/completions", "body": {"prompt": "Hi", "top_p": 7}}, "top_p"),
        ({"url": "/v1/completions", "body": {}, "deadline_seconds": 1e30}, "deadline_seconds"),
    ],
)
def test_a_bad_submission_is_refused_by_name(scripted, body, param):
    refusal = scripted.http.post("/v1/jobs", json=body)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("job_id", ["nope", "job_" + "0" * 46, "*", "%0d%0a", "雪"])
def test_an_unknown_job_is_404(scripted, job_id):
    for method, path in [("GET", ""), ("GET", "/events"), ("POST", "/cancel")]:
        refusal = scripted.http.request(method, f"/v1/jobs/{job_id}{path}")
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (404, "job_not_found")


def test_equal_requests_under_one_key_share_one_job(scripted):
    headers = {"Idempotency-Key": f"a key: {{{uuid.uuid4()}}}"}
    bodies = [{"prompt": "Unseeded", "max_tokens": 9}, {"max_tokens": 9, "prompt": "Unseeded"}] * 4
    with ThreadPoolExecutor(8) as pool:
        post = scripted.http.post
        replies = list(pool.map(lambda b: post("/v1/completions", json=b, headers=headers), bodies))
    assert len({(reply.headers["x-job-id"], reply.text) for reply in replies}) == 1
    job = post("/v1/jobs", json={"url": "/v1/completions", "body": bodies[0]}, headers=headers)
    assert job.json()["result"] == replies[0].json()


def test_another_body_under_a_key_gets_a_409_that_the_sdk_does_not_retry(scripted):
    sent = []
    http = openai.DefaultHttpxClient(event_hooks={"request": [sent.append]})
    headers = {"Idempotency-Key": str(uuid.uuid4())}
    client = scripted.client(max_retries=2, http_client=http, default_headers=headers)
    client.completions.create(model=MODEL, prompt="One")
    with pytest.raises(openai.ConflictError, match="different request"):
        client.completions.create(model=MODEL, prompt="Two")
    assert len(sent) == 2


def test_a_refused_request_does_not_use_up_its_key(scripted):
    headers = {"Idempotency-Key": str(uuid.uuid4())}
    for prompt, status in [([49152], 400), ([1], 200)]:
        reply = scripted.http.post("/v1/completions", json={"prompt": prompt}, headers=headers)
        assert reply.status_code == status
