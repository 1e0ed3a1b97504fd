"""The HTTP side that the wire formats share."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, ClassVar, TypeAlias, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from llguidance import LLMatcher

from harness.stand_ins.engine import Engine
from harness.stand_ins.options import Flaw, Options
from harness.stand_ins.sampler import Rules
from tokenmill.catalog import ModelCard
from tokenmill.grammar import GrammarChecker, GrammarError

Json: TypeAlias = dict[str, Any]
T = TypeVar("T")


class Rejected(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class StandIn(ABC):
    rules: ClassVar[Rules]

    def __init__(self, card: ModelCard, options: Options | None = None) -> None:
        self.card = card
        self.options = options = options or Options()
        self.name = f"stand-in-{options.weights}"
        self.engine = Engine(card, options, self.rules)
        self.model = self.engine.model
        self.flaws = self.engine.flaws
        """May be changed in place at any time."""
        self.is_ready = True
        """Whether the health route answers with 200."""
        self.bodies: list[Json] = []
        """Of the requests to generate, the rejected ones too."""
        self.app = web.Application(middlewares=[self._guard], client_max_size=2**26)
        self.app.add_routes(self._routes())
        self._num_unavailable = 0
        self._grammars = GrammarChecker(card)

    def fail_in_stream(self, count: int = 1, *, after_tokens: int = 0) -> None:
        """The next calls fail behind a status of 200."""
        self.engine.num_failures, self.engine.tokens_before_failure = count, after_tokens

    def fail_with_503(self, count: int = 1) -> None:
        self._num_unavailable = count

    @asynccontextmanager
    async def serve(self, port: int = 0) -> AsyncIterator[str]:
        """Gives its URL. Leaving cuts off the open streams, as a crash would."""
        runner = web.AppRunner(
            self.app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None
        )
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()
            await self.engine.stop()

    @abstractmethod
    def _routes(self) -> list[web.RouteDef]: ...

    @abstractmethod
    def _needs_key(self, path: str) -> bool: ...

    @abstractmethod
    def _error(self, message: str, status: int) -> Json: ...

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        key, given = self.options.api_key, request.headers.get("Authorization")
        if key and self._needs_key(request.path) and given != f"Bearer {key}":
            return reply({"error": "Unauthorized"}, 401)
        try:
            return await handler(request)
        except Rejected as error:
            return reply(self._error(str(error), error.status), error.status)

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response(status=200 if self.is_ready else 503)

    async def _admit(self, request: web.Request, kind: type[T]) -> T:
        """The body of a request to generate."""
        self.bodies.append(body := parse(await request.json(), Json))
        if self._num_unavailable:
            self._num_unavailable -= 1
            raise Rejected("The request queue is full.", 503)
        return parse(body, kind)

    def _check_ids(self, field: str, token_ids: Iterable[int]) -> None:
        if outside := [each for each in token_ids if not 0 <= each < self.card.vocab_size]:
            raise Rejected(f"{field} has ids that are out of the vocabulary: {outside}")

    def _check_bias(self, has_bias: bool, min_p: float | None) -> None:
        if Flaw.NO_BIAS in self.flaws and (has_bias or min_p):
            raise Rejected("min_p and logit_bias are not supported with speculative decoding.")

    def _compile(self, lark: str) -> LLMatcher:
        try:
            return self._grammars.compile(lark)
        except GrammarError as error:
            raise Rejected(f"Grammar error: {error}") from None


def parse(body: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(body, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise Rejected(str(error)) from None


def reply(body: object, status: int = 200) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, content_type="application/json")


async def send_events(request: web.Request, events: AsyncGenerator[Json]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionError):
        async with aclosing(events):
            await response.prepare(request)
            async for event in events:
                await response.write(b"data: " + msgspec.json.encode(event) + b"\n\n")
        await response.write(b"data: [DONE]\n\n")
    return response
