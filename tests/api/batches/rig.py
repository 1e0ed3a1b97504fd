"""Chores as a real process, batch files to feed them, and a webhook's receiver."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import MODEL
from harness.processes import Process
from harness.scripted import script_text
from harness.waiting import wait_for
from tokenmill.settings import ChoresSettings

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
ENDINGS = ("completed", "failed", "expired", "cancelled")


def run_chores(settings):
    from tokenmill_api.chores.main import run

    run(settings)


def start_chores(fleet, *, wait=True, **settings):
    defaults = {
        "model": [fleet.model],
        "redis_url": fleet.redis_url,
        "data_dir": fleet.folder / "data",
    }
    chores = Process(fleet.log_path("chores"), run_chores, ChoresSettings(**defaults | settings))
    fleet.others.append(chores)

    def is_ready():
        assert chores.is_alive, chores.log
        return "chores are ready" in chores.log

    if wait:
        wait_for(is_ready, "the chores")
    return chores


def row(custom_id, answer=None, url=CHAT, **body):
    """A row that the scripted model answers with `answer`, by default its own id."""
    prompt = script_text(custom_id if answer is None else answer)
    asked = {
        CHAT: {"messages": [{"role": "user", "content": prompt}]},
        COMPLETIONS: {"prompt": prompt, "max_tokens": 64},
        RESPONSES: {"input": prompt},
    }[url]
    body = {"model": MODEL, "temperature": 0, **asked, **body}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def endless_row(custom_id):
    return row(custom_id, url=COMPLETIONS, prompt="go", max_tokens=8000, ignore_eos=True)


def jsonl(rows):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in rows).encode()


def start_batch(client, content, endpoint=CHAT, **options):
    content = content if isinstance(content, bytes) else jsonl(content)
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    options = {"completion_window": "24h"} | options
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, **options)


def wait_for_batch(client, batch, condition=lambda batch: batch.status in ENDINGS):
    def found():
        nonlocal batch
        time.sleep(0.03)
        batch = client.batches.retrieve(batch.id)
        return batch if condition(batch) else None

    try:
        return wait_for(found, f"the batch {batch.id}")
    except TimeoutError as error:
        error.add_note(f"It is {batch.status}, with {batch.request_counts} and {batch.errors}")
        raise


def run_batch(client, content, endpoint=CHAT, **options):
    return wait_for_batch(client, start_batch(client, content, endpoint, **options))


def read_file(client, file_id):
    content = client.files.content(file_id).content if file_id else b""
    return [json.loads(line) for line in content.split(b"\n")[:-1]]


def text_of(line):
    body = line["response"]["body"]
    if "output" in body:
        return body["output"][0]["content"][0]["text"]
    choice = body["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def answers(client, batch):
    return [(line["custom_id"], text_of(line)) for line in read_file(client, batch.output_file_id)]


def stored_files(fleet):
    return [path for path in (fleet.folder / "data" / "files").rglob("*") if path.is_file()]


class Receiver:
    """Answers with each of `statuses` in turn, then 200. With `stalls` it never answers."""

    def __init__(self, statuses=(), *, location=None, stalls=False):
        self.calls = []
        self._closing = threading.Event()
        receiver, statuses = self, list(statuses)

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                receiver.calls.append((dict(self.headers), body))
                if stalls:
                    receiver._closing.wait()
                    return
                self.send_response(statuses.pop(0) if statuses else 200)
                if location:
                    self.send_header("location", location)
                self.end_headers()

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def events(self):
        """The type and the subject of each call."""
        bodies = [json.loads(body) for _, body in self.calls]
        return [(body["type"], body["data"]["id"]) for body in bodies]
