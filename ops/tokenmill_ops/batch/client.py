"""The few calls that `tokenmill batch` makes. Each is safe to repeat."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, Self

import httpx

from tokenmill.broker.address import public_url
from tokenmill.errors import StartupError
from tokenmill_ops.front_end import without_v1

_TIMEOUT = httpx.Timeout(120, connect=10)


class Unavailable(StartupError):
    """The server is away or busy, and the same call may work later."""


class NotFound(StartupError):
    """The server has no such file or batch."""


class Conflict(StartupError):
    """The call does not fit the state of its subject."""


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        base_url = f"{without_v1(url)}/v1"
        self.public_url = public_url(base_url)
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise StartupError("--api-key may hold only visible ASCII")
        headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self.caller = hashlib.sha256(f"{self.public_url} {headers}".encode()).hexdigest()[:8]
        """Tells one URL and key from another, and is too short to give a key away."""
        self._http = httpx.Client(base_url=base_url, headers=headers, timeout=_TIMEOUT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def check(self) -> None:
        """Finds a wrong URL or key before a long upload does."""
        self._call("GET", "/batches", params={"limit": 1})

    def upload(self, name: str, file: BinaryIO, key: str) -> str:
        form = {"data": {"purpose": "batch"}, "files": {"file": (name, file)}}
        return str(self._call("POST", "/files", headers={"idempotency-key": key}, **form)["id"])

    def create(self, file_id: str, endpoint: str, window: str, key: str) -> str:
        body = {"input_file_id": file_id, "endpoint": endpoint, "completion_window": window}
        headers = {"idempotency-key": key}
        return str(self._call("POST", "/batches", json=body, headers=headers)["id"])

    def retrieve(self, batch_id: str) -> dict[str, Any]:
        return self._call("GET", f"/batches/{batch_id}")

    def cancel(self, batch_id: str) -> None:
        with suppress(Conflict):  # it has just ended
            self._call("POST", f"/batches/{batch_id}/cancel")

    def models(self) -> list[str]:
        return [model["id"] for model in self._call("GET", "/models").get("data", [])]

    def default_model(self) -> str | None:
        """The one that answers a request which names none."""
        models = self._call("GET", "/models").get("data", [])
        return next((it["id"] for it in models if it.get("is_default", len(models) == 1)), None)

    def download(self, file_id: str, target: BinaryIO) -> None:
        with self._open("GET", f"/files/{file_id}/content") as response:
            target.writelines(response.iter_bytes())

    def _call(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        with self._open(method, path, **options) as response:
            response.read()
        try:
            return dict(response.json())
        except (ValueError, TypeError):
            raise StartupError(f"{self.public_url} does not answer as a Batch API") from None

    @contextmanager
    def _open(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    response.read()
                    raise self._explain(response)
                yield response
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
            raise Unavailable(f"cannot reach {self.public_url}: {cause}") from None

    def _explain(self, response: httpx.Response) -> StartupError:
        status = response.status_code
        try:
            cause = response.json()["error"]["message"]
        except (ValueError, LookupError, TypeError):
            cause = response.reason_phrase
        message = f"{self.public_url} answered {status}: {cause}"
        if status == 401:
            return StartupError(f"{message} Set TOKENMILL_API_KEY.")
        if status == 429 or status >= 500:
            return Unavailable(message)
        return {404: NotFound, 409: Conflict}.get(status, StartupError)(message)
