"""The admin key in a data directory, and where the commands send it."""

import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from tests.ops.administering import Commands
from tests.ops.serving import serving
from tokenmill.errors import StartupError
from tokenmill_ops.admin.settings import DEFAULT_URL
from tokenmill_ops.admin.target import find_target
from tokenmill_ops.admin_key import KEY_FILE, ServeRecord, keep_key, read_key, recording

OWN = "http://127.0.0.1:9000"


@pytest.fixture
def kept(tmp_path):
    keep_key(tmp_path)
    return read_key(tmp_path)


@pytest.fixture
def redirector():
    """Sends every request on to itself, and notes each one's key."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.keys.append(self.headers["authorization"])
            self.send_response(307)
            self.send_header("location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.keys = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_serve_keeps_a_private_key_stays_open_and_shows_a_command_that_works(fleet, fleet_folder):
    path = fleet_folder / "my data" / KEY_FILE
    _, *words = shlex.split(fleet.wait_for_output(r"  (tokenmill models list .*)\n")[1])
    assert [model["id"] for model in Commands().json(*words)] == ["small"]
    assert path.stat().st_mode & 0o777 == 0o600
    assert str(path) in fleet.output and read_key(path.parent) not in fleet.output
    assert httpx.get(f"{fleet.url}/v1/models").status_code == 200
    assert Commands().json(*words, f"--url={fleet.url.replace('127.0.0.1', 'localhost')}/v1")
    for key in ("wrong", ""):
        assert "403" in Commands(f"--api-key={key}").failure(*words)


def test_the_kept_key_does_not_open_a_server_to_other_machines(tmp_path, model_flag):
    with serving(tmp_path, model_flag, "--workers=0", "--host=0.0.0.0") as fleet:
        assert fleet.process.wait() == 1
    assert "no keys are set" in fleet.output.splitlines()[-1]


def test_a_key_is_kept_and_made_private_again(tmp_path, kept):
    (tmp_path / KEY_FILE).chmod(0o644)
    assert keep_key(tmp_path).stat().st_mode & 0o777 == 0o600
    assert read_key(tmp_path) == kept
    (tmp_path / KEY_FILE).write_text("\n")
    keep_key(tmp_path)
    assert len(read_key(tmp_path)) == len(kept) and read_key(tmp_path) != kept


@pytest.mark.parametrize("url", [None, OWN, f"{OWN}/v1/", "http://LOCALHOST:9000/"])
def test_the_key_goes_to_the_recorded_address_however_it_is_spelt(tmp_path, kept, url):
    with recording(tmp_path, ServeRecord(OWN, keeps_key=True)):
        target = find_target(url, None, tmp_path)
    assert (target.url, target.api_key) == (OWN, kept)


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1:9001",
        "http://127.0.0.2:9000",
        "http://[::1]:9000",
        "https://127.0.0.1:9000",
        "http://127.0.0.1:9000/other",
        "http://localhost.example:9000",
        "http://127.0.0.1:9000@example.com",
    ],
)
def test_it_is_for_no_other_url(tmp_path, kept, url):
    with recording(tmp_path, ServeRecord(OWN, keeps_key=True)):
        target = find_target(url, None, tmp_path)
    assert (target.url, target.api_key) == (url, None) and OWN in target.why_no_key


def test_nor_for_a_server_that_was_given_its_keys_or_was_killed(tmp_path, kept):
    with recording(tmp_path, ServeRecord(OWN, keeps_key=False)):
        assert find_target(None, None, tmp_path).api_key is None
        assert find_target(None, "given", tmp_path).url == OWN
    left = tmp_path / "serve-killed.json"
    left.write_text(json.dumps({"url": OWN, "keeps_key": True}))
    assert find_target(OWN, None, tmp_path).api_key is None
    assert find_target(None, None, tmp_path).url == DEFAULT_URL
    with recording(tmp_path, ServeRecord(OWN, keeps_key=True)):
        assert not left.exists()


def test_of_two_servers_with_one_directory_one_must_be_named(tmp_path, kept):
    other = "http://127.0.0.1:9001"
    with recording(tmp_path, ServeRecord(OWN, True)), recording(tmp_path, ServeRecord(other, True)):
        assert find_target(other, None, tmp_path).api_key == kept
        with pytest.raises(StartupError, match=f"choose one with --url: {OWN}, {other}"):
            find_target(None, None, tmp_path)


def test_it_follows_no_redirect_and_reaches_no_stranger(tmp_path, kept, redirector):
    commands = Commands(f"--data-dir={tmp_path}")
    with recording(tmp_path, ServeRecord(redirector.url, keeps_key=True)):
        assert "307" in commands.failure("keys", "list")
    commands.failure("keys", "list", f"--url={redirector.url}")
    assert redirector.keys == [f"Bearer {kept}", None]


def test_it_passes_through_no_proxy(fleet, fleet_folder, redirector):
    assert fleet.url
    proxied = {"http_proxy": redirector.url, "no_proxy": "", "NO_PROXY": ""}
    assert Commands(f"--data-dir={fleet_folder / 'my data'}", **proxied).json("models", "list")
    assert redirector.keys == []
