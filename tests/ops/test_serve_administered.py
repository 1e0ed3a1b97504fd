"""One `tokenmill serve` with secrets, whose models an admin changes, and its restart."""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from harness.waiting import wait_for, wait_for_equal
from tests.ops.administering import Commands
from tests.ops.serving import is_gone, serving, wait_until_gone
from tests.ops.test_serve import ENDLESS
from tests.support.checkpoints import make_checkpoint
from tokenmill_ops.admin_key import read_key

FLAGS = ("--kernels=torch", "--device=cpu", "--kv-cache-tokens=100000", "--threads=1")
KEY, OWN_KEY, HOOK_SECRET = "tenant,secret", "exported-secret", "hook,secret"


@pytest.fixture(scope="module")
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            server.paths.put(self.path)
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = queue.Queue()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("administered")


@pytest.fixture(scope="module")
def served(folder, model_flag, receiver):
    hook = f"--webhooks=acme:{HOOK_SECRET}:http://127.0.0.1:{receiver.server_port}/in?tags=a,b"
    variables = {"TOKENMILL_API_KEYS": json.dumps([f"acme:{KEY}"]), "TOKENMILL_API_KEY": OWN_KEY}
    with serving(folder, model_flag, hook, *FLAGS, **variables) as fleet:
        assert fleet.url
        yield fleet


@pytest.fixture
def admin(folder):
    return Commands(f"--data-dir={folder / 'my data'}")


def call(fleet, method, path, **options):
    headers = {"x-api-key": KEY}
    reply = httpx.request(method, fleet.url + path, headers=headers, timeout=None, **options)
    return reply.raise_for_status().json()


def submit(fleet, model, max_tokens=2):
    body = {"model": model, "prompt": "Hi", "max_tokens": max_tokens, "ignore_eos": True}
    return call(fleet, "POST", "/v1/jobs", json={"url": "/v1/completions", "body": body})["id"]


def finish(fleet, job_id):
    return call(fleet, "GET", f"/v1/jobs/{job_id}", params={"wait": 200})["status"]


def workers_of(fleet, name):
    return [each for each in fleet.children("worker") if f"={name}=" in " ".join(each.cmdline())]


def test_a_webhook_url_may_hold_a_comma_and_workers_hold_no_secret(served, receiver, folder):
    assert finish(served, submit(served, "small")) == "completed"
    assert receiver.paths.get(timeout=90) == "/in?tags=a,b"
    secrets = {KEY, OWN_KEY, HOOK_SECRET, read_key(folder / "my data")}

    def held_by(role):
        [process] = served.children(role)
        return {secret for secret in secrets if secret in str(process.environ())}

    assert held_by("worker") == set()
    assert (held_by("chores"), held_by("api")) == ({HOOK_SECRET}, {KEY, HOOK_SECRET})
    public = served.output + str([child.cmdline() for child in served.children()])
    assert not [secret for secret in secrets if secret in public]


def test_a_model_comes_and_goes_beside_a_stream(served, admin, folder):
    [first] = workers_of(served, "small")
    extra = make_checkpoint(folder / "extra", max_position_embeddings=100_000)
    body = {"prompt": "Hi", "max_tokens": ENDLESS, "ignore_eos": True, "stream": True}
    options = {"json": body, "headers": {"x-api-key": KEY}, "timeout": None}
    with httpx.stream("POST", f"{served.url}/v1/completions", **options) as stream:
        admin.text("models", "add", f"extra={extra}")
        short, endless = submit(served, "extra"), submit(served, "extra", ENDLESS)
        admin.text("models", "remove", "extra")
        assert finish(served, short) == "completed"
        [worker] = workers_of(served, "extra")

        def progress():
            return admin.json("jobs", "show", endless)["progress"]["generated_tokens"]

        wait_for(lambda: progress() > 20, "tokens of the removed model")
        assert not is_gone(worker)
        admin.text("jobs", "cancel", endless)
        wait_until_gone([worker])
        streamed = admin.json("jobs", "show", stream.headers["x-job-id"])
        assert (streamed["attempts"], streamed["error"]) == (1, None)
    assert served.children("worker") == [first]


def test_a_drained_worker_is_replaced_and_has_not_crashed(served, admin):
    [old] = workers_of(served, "small")
    [report] = [it for it in call(served, "GET", "/v1/fleet")["workers"] if it["pid"] == old.pid]
    admin.text("workers", "drain", report["id"])
    wait_until_gone([old])
    assert finish(served, submit(served, "small")) == "completed"
    assert "worker 0 of small has been drained" in served.output
    assert "restarting" not in served.output


def test_a_restart_serves_what_an_admin_left_even_beside_a_broken_model(tmp_path, model_flag):
    data_dir = tmp_path / "my data"
    admin = Commands(f"--data-dir={data_dir}")
    sound, broken = (make_checkpoint(tmp_path / name) for name in ("sound", "broken"))
    (broken / "model.safetensors").unlink()
    with serving(tmp_path, model_flag, "--workers=0") as fleet:
        job_id = submit(fleet, "small")
        key = read_key(data_dir)
        admin.text("models", "add", f"sound={sound}")
        admin.text("models", "add", f"broken={broken}")
        admin.text("models", "remove", "small")
    assert not list(data_dir.glob("serve-*"))
    with serving(tmp_path, model_flag, *FLAGS) as fleet:
        fleet.wait_for_output(r"restarting worker 0 of broken .*safetensors")
        assert fleet.wait_for_output(r'curl .*\n.*"model": "(\w+)"')[1] == "sound"
        admin.text("models", "remove", "broken")
        assert finish(fleet, job_id) == finish(fleet, submit(fleet, "sound")) == "completed"
        kept = workers_of(fleet, "sound")
        wait_for_equal(
            lambda: fleet.children("worker"), kept, "the removed models' workers to stop"
        )
        assert read_key(data_dir) == key
