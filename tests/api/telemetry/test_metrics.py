"""The metrics of a running fleet: its front end's and its workers'."""

import signal

import pytest

from harness import MODEL
from harness.fleet import Fleet
from harness.waiting import free_port, wait_for_equal
from tests.support import APPLE
from tests.support.observing import Scrape

ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def watched(tmp_path_factory, card):
    with Fleet(tmp_path_factory.mktemp("watched"), card) as fleet:
        fleet.worker_port = free_port()
        fleet.start_api(api_keys=["acme:sesame"]).http.headers["authorization"] = "Bearer sesame"
        fleet.start_worker(metrics_port=fleet.worker_port, step_seconds=0.005, speculate="ngram")
        yield fleet


def rise(port):
    """Gives how far a metric has risen since this call."""
    before = Scrape(port)

    def since(name, **labels):
        return (Scrape(port).total(name, **labels) or 0) - (before.total(name, **labels) or 0)

    return since


def test_a_workers_counts_match_the_usage_that_clients_are_told(watched):
    since = rise(watched.worker_port)
    body = {"prompt": list(range(100, 140)), "max_tokens": 12, "n": 2, "logprobs": 1}
    body |= {"temperature": 0, "logit_bias": {APPLE: 100}}
    usages = [watched.http.post("/v1/completions", json=body).json()["usage"] for _ in range(2)]
    wait_for_equal(lambda: since("job_endings_total", status="completed"), 2, "both endings")

    assert since("generation_tokens_total") == since("logprob_rows_total") == 48
    assert since("prompt_tokens_total") == since("prefix_cache_queries_total") == 80
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert since("prefix_cache_hits_total") == cached > 0
    assert since("request_success_total", finished_reason="length") == 4
    accepted = since("draft_tokens_accepted_total")
    assert since("draft_tokens_total") >= accepted > 0
    assert (
        since("batch_size_sum") == since("inter_token_latency_seconds_count") + 4 == 48 - accepted
    )
    stages = ("request_queue_time", "time_to_first_token", "e2e_request_latency")
    assert [since(f"{name}_seconds_count", lane="interactive") for name in stages] == [2, 2, 2]
    queued, first, whole = (since(f"{name}_seconds_sum") for name in stages)
    assert 0 < queued < first < whole


def test_a_stream_is_open_until_its_client_hangs_up_which_counts_as_cancelled(watched):
    since = rise(watched.worker_port)
    with watched.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as reply:
        lines = reply.iter_lines()
        next(lines)
        scrape = Scrape(watched.api.port)
        assert scrape.total("open_streams") == 1
        assert scrape.total("queue_unfinished_jobs", lane="interactive") == 1
        assert scrape.total("queue_waiting_jobs") == 0
        assert "acme" not in scrape.text + Scrape(watched.worker_port).text
    wait_for_equal(lambda: since("job_endings_total", status="cancelled"), 1, "the ending")
    wait_for_equal(lambda: Scrape(watched.api.port).total("open_streams"), 0, "no open stream")


def test_requests_are_counted_by_template_and_junk_adds_no_series(watched):
    def send_junk(word):
        watched.http.get(f"/v1/jobs/{word}")
        watched.http.get(f"/v1/models/{word}/{word}")
        watched.http.get(f"/{word}?{word}")
        watched.http.get(f"/v1/jobs/{word}", headers={"authorization": word})
        watched.http.post("/v1/completions", json={"model": word, "prompt": word})
        return Scrape(watched.api.port)

    since = rise(watched.api.port)
    for method in ("PROPFIND", "PURGE", "LOCK"):
        watched.http.request(method, "/v1/completions")
    first, *_, last = (send_junk(f'junk"{number}') for number in range(4))
    assert len(first.samples) == len(last.samples) and "junk" not in last.text
    assert last.values_of("model_name") == {MODEL}
    assert since("http_requests_total", method="other", route="/v1/completions", status="405") == 3
    assert since("http_requests_total", route="/v1/jobs/{job_id}", status="404") == 4
    assert since("http_requests_total", route="other", status="401") == 4
    assert since("http_request_duration_seconds_count", method="POST") == 4


def test_the_backlog_a_failover_and_an_outage_all_show(fleet):
    api = fleet.start_api()
    jobs = [fleet.submit(ENDLESS) for _ in range(5)]
    scrape = Scrape(api.port)
    assert scrape.total("queue_waiting_jobs", model_name=MODEL, lane="background") == 5
    assert scrape.total("queue_oldest_waiting_seconds", lane="background") > 0
    assert (scrape.total("workers_live"), scrape.total("workers_wanted")) == (0, 1)

    lost = fleet.start_worker(max_batch=2, step_seconds=0.02, lease_seconds=1)
    fleet.wait_for_tokens(jobs[1])
    assert Scrape(api.port).total("workers_wanted") == 3
    assert fleet.http.get("/v1/fleet").json()["models"] == [
        {"model": MODEL, "live_workers": 1, "wanted_workers": 3}
    ]
    lost.kill()
    heir = fleet.start_worker(step_seconds=0.02)
    wait_for_equal(lambda: heir.metric("tokenmill_failovers_total"), 2, "both failovers")
    assert (scrape.total("workers_lost_total"), scrape.total("jobs_ended_total")) == (0, 0)
    fleet.http.post(f"/v1/jobs/{jobs[-1]}/cancel")
    scrape = Scrape(api.port)
    assert scrape.total("workers_lost_total", model_name=MODEL) == 1
    assert scrape.total("jobs_ended_total", status="cancelled") == 1

    for way_of_going in (signal.SIGSTOP, signal.SIGKILL):
        fleet.store.process.send_signal(way_of_going)
        scrape = Scrape(api.port)
        assert (scrape.total("store_up"), scrape.total("queue_waiting_jobs")) == (0, None)
        assert scrape.total("http_requests_total", route="/v1/jobs", status="202") == 5
