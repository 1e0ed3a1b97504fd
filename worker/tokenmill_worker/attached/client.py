"""HTTP to an engine: JSON, Prometheus text and server-sent events, with two kinds of failure."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

T = TypeVar("T")

RETRY_SECONDS = (0.05, 0.5, 2.0)
"""The pauses before a call that has failed is made again."""

_LONGEST_MESSAGE = 400


class EngineError(Exception):
    """A call has failed, and might succeed if it is made again."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The engine's HTTP status, if it gave one."""


class Refusal(EngineError):
    """The engine does not take this request, and never will."""


class EngineClient:
    """Made and used on one event loop."""

    def __init__(
        self, url: str, api_key: str | None = None, silence_seconds: float | None = None
    ) -> None:
        """A request fails once nothing of its reply has come for `silence_seconds`."""
        self.url = url
        self.num_open = 0
        """The POSTs that are under way."""
        self.num_reads = 0
        """Rises whenever a POST is answered, in whole or in part."""
        self.num_broken = 0
        """The requests whose connection has failed."""
        self._api_key = api_key
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        self._session = aiohttp.ClientSession(
            # An idle connection would hold one of llama.cpp's few threads.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers=headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            timeout=aiohttp.ClientTimeout(sock_read=silence_seconds),
        )

    async def close(self) -> None:
        await self._session.close()

    async def ping(self, path: str) -> None:
        async with self._open(path):
            pass

    async def get(self, path: str, kind: type[T]) -> T:
        async with self._open(path) as response:
            return msgspec.json.decode(await response.read(), type=kind)

    async def metrics(self, path: str, *names: str) -> list[Sample]:
        async with self._open(path) as response:
            lines = (await response.text(errors="replace")).splitlines()
        wanted = "\n".join(line for line in lines if line.startswith(names))
        families = text_string_to_metric_families(wanted)
        return [each for family in families for each in family.samples if each.name in names]

    async def post(self, path: str, body: dict[str, Any], kind: type[T]) -> T:
        async with self._open(path, body) as response:
            self.num_reads += 1
            return msgspec.json.decode(await response.read(), type=kind)

    async def stream(
        self, path: str, body: dict[str, Any], decoder: msgspec.json.Decoder[T]
    ) -> AsyncGenerator[T]:
        """Each event's data. Closing the generator hangs up, which aborts the engine's request."""
        async with self._open(path, body) as response:
            rest = b""
            while data := await response.content.readany():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):  # and so no keep-alive
                        self.num_reads += 1
                        yield decoder.decode(line[6:])

    def failure(self, error: object, status: int | None = None) -> EngineError:
        """For what an engine sent in place of a reply, also inside a stream with status 200."""
        while isinstance(error, dict):
            code = error.get("code")
            status = status or (code if isinstance(code, int) else None)
            error = error.get("error") or error.get("message") or error.get("detail") or str(error)
        message = " ".join(str(error).split())
        if self._api_key:
            message = message.replace(self._api_key, "***")
        kind = Refusal if status in (400, 413, 422) else EngineError
        return kind(message[:_LONGEST_MESSAGE], status)

    @asynccontextmanager
    async def _open(
        self, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        self.num_open += body is not None
        try:
            request = self._session.request(
                method, self.url + path, data=data, allow_redirects=False
            )
            async with request as response:
                if response.status != 200:
                    raise self.failure(await _read_error(path, response), response.status)
                yield response
        except (aiohttp.ClientError, OSError) as error:
            self.num_broken += 1
            raise self.failure(str(error) or type(error).__name__) from None
        except msgspec.DecodeError as error:
            raise self.failure(f"the reply to {path} is not this engine's: {error}", 200) from None
        finally:
            self.num_open -= body is not None


async def _read_error(path: str, response: aiohttp.ClientResponse) -> object:
    if response.status != 404 and response.content_type == "application/json":
        return msgspec.json.decode(await response.read())
    return f"{path} answered with status {response.status}"
