"""A Hugging Face hub on loopback that holds one model, and can be made to misbehave."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "acme/tiny"

_INFO = re.compile(rf"/api/models/{REPOSITORY}(?:/revision/(.+))?")
_TREE = re.compile(rf"/api/models/{REPOSITORY}/tree/([^/]+)")
_FILE = re.compile(rf"/{REPOSITORY}/resolve/([^/]+)/(.+)")


class Hub:
    def __init__(self, home):
        """`home` is a folder for the cache of its clients."""
        self.home = home
        self.revisions = {}
        self.requests = []
        self.is_silent = False
        """It accepts connections, and never answers."""
        self.failure = None
        """A status to answer everything with."""
        self.gate_token = None
        """The token that downloads need. As on the real hub, the list of files needs none."""
        self.closed = threading.Event()
        self._commits = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def variables(self):
        """The environment of a client, with the library's own time limits out of the way."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "100000",
            "HF_HUB_DOWNLOAD_TIMEOUT": "100000",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }

    def push(self, folder, revision="main"):
        """Commits the folder's files, and returns the commit's hash."""
        commit = _sha1(f"commit {len(self._commits)}".encode())
        files = (path for path in folder.rglob("*") if path.is_file())
        self._commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        self.revisions |= {revision: commit, commit: commit}
        return commit

    def answer(self, path, authorization):
        """The status, headers and body for a request."""
        if self.failure:
            return self.failure, {}, b""
        match = _INFO.fullmatch(path) or _TREE.fullmatch(path) or _FILE.fullmatch(path)
        if not match:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if not (commit := self.revisions.get(unquote(match[1] or "main"))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self._commits[commit]
        if match.re is _INFO:
            return 200, {}, json.dumps({"id": REPOSITORY, "sha": commit}).encode()
        if match.re is _TREE:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": _sha1(content)}
                for name, content in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if self.gate_token and authorization != f"Bearer {self.gate_token}":
            return 403 if authorization else 401, {"X-Error-Code": "GatedRepo"}, b""
        content = files[match[2]]
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_sha1(content)}"'}, content


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.is_silent:
            hub.closed.wait()
            return
        status, headers, body = hub.answer(path, self.headers["Authorization"])
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _sha1(content):
    return hashlib.sha1(content).hexdigest()
