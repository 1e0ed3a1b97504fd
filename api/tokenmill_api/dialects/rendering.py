"""A reply is a fold over its job's log, and the same on every replay."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from tokenmill.errors import RequestError
from tokenmill.events import Ended, Event, Finished, Prefilled, Token
from tokenmill.jobs import Job, Status
from tokenmill.tokenizer import Tokenizer
from tokenmill_api.dialects.openai.logprobs import LogprobWriter
from tokenmill_api.parsing.syntax import Syntax

VIEW_VERSION = 1

encode = msgspec.json.encode


class View(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a request says about its reply's shape. Stored views omit these defaults."""

    version: int
    include_usage: bool = False
    continuous_usage: bool = False
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    tokens_as_ids: bool = False
    syntax: Syntax = Syntax()
    include_reasoning: bool = True
    echo: list[str | None] = []
    """For each prompt, the text to put before the reply. None is the prompt's tokens, decoded."""
    settings: dict[str, Any] = {}
    """The fields that a Response repeats from its request."""
    input_items: msgspec.Raw = msgspec.Raw()
    """A Response's input, left as JSON since rendering never reads it."""


def decode_view(raw: bytes) -> View:
    view = msgspec.json.decode(raw, type=View)
    if view.version > VIEW_VERSION:
        raise RequestError("This job was submitted through a newer front end.", status=503)
    return view


class Renderer(ABC):
    """Each item that `open` and `feed` return is one whole SSE frame, without an id."""

    id_prefix: ClassVar[str]

    def __init__(self, job: Job, view: bytes, tokenizer: Tokenizer, streaming: bool | None) -> None:
        self.id = self.id_prefix + job.id.removeprefix("job_")
        self._job = job
        self._view = decode_view(view)
        self._tokenizer = tokenizer
        self._logprobs = LogprobWriter(tokenizer, tokens_as_ids=self._view.tokens_as_ids)
        self._makes_frames = streaming is not False
        self._keeps_body = streaming is not True
        self._num_prompt_tokens = sum(map(len, job.prompts))
        self._num_cached_tokens = 0
        self._num_output_tokens = 0
        self._start()

    def feed(self, event: Event) -> list[bytes]:
        if isinstance(event, Token):
            self._num_output_tokens += 1
            return self._token(event)
        if isinstance(event, Prefilled):
            self._num_cached_tokens += event.cached_tokens
            return self._prefilled(event)
        return self._finished(event) if isinstance(event, Finished) else self._ended(event)

    @abstractmethod
    def open(self) -> list[bytes]:
        """The frames that come before any entry of the log."""

    @abstractmethod
    def body(self, status: Status) -> dict[str, Any]:
        """The whole reply, for what was fed so far. `status` counts only until `Ended` is fed."""

    @abstractmethod
    def _start(self) -> None:
        """Sets up the fold's state."""

    @abstractmethod
    def _prefilled(self, event: Prefilled) -> list[bytes]: ...

    @abstractmethod
    def _token(self, event: Token) -> list[bytes]: ...

    @abstractmethod
    def _finished(self, event: Finished) -> list[bytes]: ...

    @abstractmethod
    def _ended(self, event: Ended) -> list[bytes]: ...

    def _prompt_fields(self, event: Prefilled) -> dict[str, Any]:
        """What a request can ask to be told about a prompt."""
        prompt, count = self._job.prompts[event.prompt], self._view.prompt_logprobs
        fields: dict[str, Any] = {"prompt_token_ids": prompt} if self._view.return_token_ids else {}
        if count is not None:
            fields["prompt_logprobs"] = self._logprobs.of_prompt(
                prompt, event.logprobs or (), count
            )
        return fields


def derived_id(prefix: str, job_id: str, *place: str | int) -> str:
    """An id for a part of a reply. It is shown to models, so it must not reveal the job's."""
    return f"{prefix}_{hashlib.sha256(encode([job_id, *place])).hexdigest()[:24]}"


def failure_message(event: Ended) -> str:
    return event.message or f"The job ended as {event.status.value}."
