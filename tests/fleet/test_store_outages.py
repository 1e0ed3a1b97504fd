"""The store restarts, comes back empty, or is set up badly."""

import signal
import subprocess

import openai
import pytest

from harness.fleet import Fleet
from harness.redis_server import RedisServer
from harness.waiting import free_port, wait_for, wait_for_equal
from tests.fleet.test_failover import DEMANDING, stream_through, undisturbed
from tokenmill.broker.address import public_url
from tokenmill.broker.store import check_store
from tokenmill.errors import StartupError
from tokenmill_ops.store import find_server

HELLO = {"prompt": "Hello", "max_tokens": 3}


def test_a_stream_rides_out_a_restart_and_new_requests_get_503(fleet):
    fleet.start_api()
    fleet.start_worker(step_seconds=0.03, lease_seconds=1)

    def fault():
        fleet.store.kill()
        for refusal in (fleet.http.post("/v1/completions", json=HELLO), fleet.http.get("/ready")):
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        assert fleet.http.get("/health").is_success
        fleet.store.start()

    chunks, job = stream_through(fleet, fault)
    assert job["attempts"] == 1
    assert chunks == undisturbed(fleet)


def test_when_the_store_comes_back_empty_clients_get_an_error_and_workers_recover(fleet):
    fleet.start_api()
    fleet.start_worker(step_seconds=0.02)
    stream = fleet.client().completions.create(
        model=DEMANDING["model"], prompt="Go", max_tokens=8000, stream=True
    )
    next(stream)
    fleet.store.restart(empty=True)
    with pytest.raises(openai.APIError, match="no longer has this job"):
        list(stream)
    assert fleet.http.post("/v1/completions", json=HELLO).is_success
    wait_for(lambda: fleet.http.get("/v1/fleet").json()["workers"])


def test_a_request_that_got_503_from_a_frozen_store_does_not_run_on(fleet):
    fleet.start_api()
    fleet.http.post(f"/v1/jobs/{fleet.submit(HELLO)}/cancel")  # loads the scripts
    fleet.store.process.send_signal(signal.SIGSTOP)
    assert fleet.http.post("/v1/completions", json=HELLO).status_code == 503
    fleet.store.process.send_signal(signal.SIGCONT)
    wait_for_equal(
        lambda: (fleet.http.get("/ready").status_code, fleet.unfinished()),
        (200, 0),
        "a ready front end and empty queues",
    )


def test_unsafe_settings_are_reported_at_start(tmp_path, caplog):
    with RedisServer(tmp_path) as server:
        check_store(server.url)
        assert not caplog.text
        for name, value, warning in [
            ("appendfsync", "everysec", "appendfsync everysec"),
            ("appendonly", "no", "no persistence"),
            ("maxmemory-policy", "allkeys-lru", "may evict"),
        ]:
            server.client.config_set(name, value)
            check_store(server.url)
            assert warning in caplog.text


def test_a_password_works_and_stays_out_of_logs(tmp_path, card):
    with RedisServer(tmp_path / "store", requirepass="s3cret/@", appendonly="no") as server:
        url = server.url.replace("//", "//:s3cret%2F%40@")
        with Fleet(tmp_path, card, redis_url=url) as fleet:
            processes = fleet.start_api(log_level="debug"), fleet.start_worker(log_level="debug")
            fleet.finish(fleet.submit(HELLO))
            server.kill()
            wait_for(lambda: all("is away" in process.log for process in processes))
            server.start()
            assert fleet.finish(fleet.submit(HELLO))["status"] == "completed"
            assert not any("s3cret" in process.log for process in processes)
        with pytest.raises(StartupError, match="cannot reach Redis") as refusal:
            check_store(server.url.replace("//", "//:wr0ng@"))
        assert "wr0ng" not in str(refusal.value)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hush@host:1/0",
        "redis://user:hush/hush@hush@host",
        "redis://user:hush?hush#hush@host",
        "unix:///run/redis.sock?password=hush",
        "redis://host?password=hush@hush",
        "hush",
    ],
)
def test_no_spelling_of_a_url_shows_its_secret(url):
    assert "hush" not in public_url(url)


def test_tls(tmp_path, card):
    if b"libssl" not in find_server().resolve().read_bytes():
        pytest.skip("this server was built without TLS")
    certificate, key, port = tmp_path / "certificate.pem", tmp_path / "key.pem", free_port()
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    names = "subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), names, "-keyout", key, "-out", certificate], check=True)
    tls = {"tls_port": port, "tls_cert_file": certificate, "tls_key_file": key}
    with RedisServer(tmp_path / "store", **tls, tls_auth_clients="no"):
        url = f"rediss://127.0.0.1:{port}"
        with pytest.raises(StartupError, match="certificate"):
            check_store(url)
        with Fleet(tmp_path, card, redis_url=f"{url}?ssl_ca_certs={certificate}") as fleet:
            fleet.start_api()
            fleet.start_worker()
            assert fleet.http.post("/v1/completions", json=HELLO).is_success
