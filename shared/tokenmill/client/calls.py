"""One request of the user's: what may be done with it, and the requests that follow from it."""

import re
from collections.abc import AsyncIterator, Iterator, Mapping

import httpx2

from tokenmill.client.bodies import json_object

KEY_HEADER = "idempotency-key"

_GENERATING = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_MAKING_JOBS = (*_GENERATING, "/v1/embeddings", "/v1/rerank")
_TAKING_KEYS = (*_MAKING_JOBS, "/v1/jobs", "/v1/batches", "/v1/files")
_HARMLESS_POST = re.compile(r".*/(cancel|tokenize|detokenize|count_tokens|input_tokens)")
_NOT_INHERITED = (
    *("content-length", "content-type", "content-encoding", "transfer-encoding"),
    *(KEY_HEADER, "last-event-id"),
)
# Closing a stream must not wait long for a free connection.
_CANCELLING_TIMEOUTS = {"pool": 2.0}


class _Body(httpx2.ByteStream):
    """A body in memory, which knows whether a connection has ever taken it."""

    was_sent = False

    def __iter__(self) -> Iterator[bytes]:
        self.was_sent = True
        return super().__iter__()

    def __aiter__(self) -> AsyncIterator[bytes]:
        self.was_sent = True
        return super().__aiter__()


class Call:
    def __init__(self, request: httpx2.Request, route: str, key: str | None = None) -> None:
        """`key` is sent if the route takes an idempotency key and the request has none."""
        self.route = route
        self.query = request.url.query.decode()
        self._request = request
        self._headers = request.headers.copy()
        self._headers.pop("host", None)
        is_post = request.method == "POST"
        takes_key = is_post and route in _TAKING_KEYS
        has_our_key = takes_key and KEY_HEADER not in self._headers
        if key and has_our_key:
            self._headers[KEY_HEADER] = key

        is_in_memory = isinstance(request.stream, httpx2.ByteStream)
        self._body = _Body(request.read()) if is_in_memory else None
        self.is_repeatable = is_in_memory and (
            takes_key or request.method in ("GET", "HEAD") or bool(_HARMLESS_POST.fullmatch(route))
        )
        """It may be sent again after it has perhaps arrived."""

        makes_job = is_post and route in _MAKING_JOBS
        fields = json_object(request.content) if makes_job and is_in_memory else {}
        is_foreground = makes_job and not fields.get("background")
        self.is_blocking = is_foreground and not fields.get("stream")
        """Its front end says nothing until the job has ended."""
        self.owns_job = is_foreground and has_our_key
        """But for our key, hanging up would cancel its job."""

    @property
    def was_sent(self) -> bool:
        return self._body is not None and self._body.was_sent

    @property
    def timeouts(self) -> dict[str, float | None]:
        return dict(self._request.extensions.get("timeout", {}))

    @property
    def held_seconds(self) -> float:
        """How long the request asks the front end to hold its reply."""
        try:
            return max(0.0, float(self._request.url.params.get("wait", 0)))
        except ValueError:
            return 0

    @property
    def first_event(self) -> int:
        """The number of the first event in the stream that it asks for."""
        if self._request.method != "GET":
            return 0
        if self.wants_event_ids:
            return int(self._headers.get("last-event-id", -1)) + 1
        return int(self._request.url.params.get("starting_after") or -1) + 1

    @property
    def wants_event_ids(self) -> bool:
        return self.route.endswith("/events")

    def request_to(self, url: httpx2.URL, timeouts: dict[str, float | None]) -> httpx2.Request:
        return httpx2.Request(
            self._request.method,
            url,
            headers=[(b"host", url.netloc), *self._headers.raw],
            stream=self._body or self._request.stream,
            extensions={**self._request.extensions, "timeout": timeouts},
        )

    def for_events(self, job_id: str, first: int) -> "Call":
        after = {"last-event-id": str(first - 1)} if first else {}
        return self._follow_up("GET", f"/v1/jobs/{job_id}/events", after, self.timeouts)

    def for_cancelling(self, job_id: str) -> "Call":
        return self._follow_up("POST", f"/v1/jobs/{job_id}/cancel", {}, _CANCELLING_TIMEOUTS)

    def for_finding_job(self) -> "Call":
        """The same key and body name the same job on /v1/jobs, which answers at once."""
        body = b'{"url":"%b","body":%b}' % (self.route.encode(), self._request.content)
        headers = {KEY_HEADER: self._headers[KEY_HEADER], "content-type": "application/json"}
        return self._follow_up("POST", "/v1/jobs", headers, _CANCELLING_TIMEOUTS, body)

    def _follow_up(
        self,
        method: str,
        route: str,
        headers: dict[str, str],
        timeouts: Mapping[str, float | None],
        body: bytes | None = None,
    ) -> "Call":
        """It keeps the other headers and the query, where a gateway may want credentials."""
        inherited = self._headers.copy()
        for name in _NOT_INHERITED:
            inherited.pop(name, None)
        inherited.update(headers)
        url, extensions = self._request.url, {**self._request.extensions, "timeout": timeouts}
        request = httpx2.Request(
            method, url, headers=inherited, content=body, extensions=extensions
        )
        return Call(request, route)
