"""A reply is a fold over its job's log, and the same on every replay."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import msgspec

from tokenmill.errors import RequestError
from tokenmill.events import Ended, Event, Finished, Pooled, Prefilled, Token
from tokenmill.jobs import Job, Status
from tokenmill.tokenizer import Tokenizer
from tokenmill_api.parsing.formats.registry import FORMATS
from tokenmill_api.parsing.syntax import Syntax

VIEW_VERSION = 1
"""A view is stamped with the oldest version that can express it."""
PACKED_LOG_VERSION = NEWEST_VIEW_VERSION = 4

encode = msgspec.json.encode

DONE_FRAME = b"data: [DONE]\n\n"

# JSON escapes this byte wherever it occurs.
_GAP = b"\0"


class Packed:
    """Encoded text, in pieces that end between characters. A large reply is never joined."""

    __slots__ = ("_pieces",)

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces())

    def pieces(self) -> list[bytes]:
        return self._pieces

    def unpack(self) -> dict[str, Any]:
        return msgspec.json.decode(bytes(self), type=dict[str, Any])


Frame: TypeAlias = bytes | Packed
"""One whole SSE frame, without an id."""


class ReplyView(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a request says about its reply's shape. Stored views omit their defaults.

    A dialect adds its own fields in a subclass.
    """

    version: int
    syntax: Syntax = Syntax()
    include_reasoning: bool = True
    ignored: tuple[str, ...] = ()
    """The parts of the request that had no effect."""
    num_prompt_tokens: int = 0
    """For a job whose record loses its prompts when it ends."""

    @classmethod
    def decode(cls, raw: bytes) -> Self:
        view = msgspec.json.decode(raw, type=cls)
        if view.version > NEWEST_VIEW_VERSION or view.syntax.format not in FORMATS:
            raise RequestError("This job was submitted through a newer front end.", status=503)
        return view

    def with_syntax(self, syntax: Syntax) -> Self:
        version = max(self.version, syntax.version)
        return msgspec.structs.replace(self, syntax=syntax, version=version)


class Usage(NamedTuple):
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int


class Renderer(ABC):
    """Turns events into frames and a body. Only one thread at a time may use it."""

    id_prefix: ClassVar[str]
    view_type: ClassVar[type[ReplyView]] = ReplyView

    def __init__(self, job: Job, view: bytes, tokenizer: Tokenizer, streaming: bool | None) -> None:
        self.id = self.id_prefix + job.id.removeprefix("job_")
        self._job = job
        self._view = self.view_type.decode(view)
        self.ignored = self._view.ignored
        self._tokenizer = tokenizer
        self._makes_frames = streaming is not False
        self._keeps_body = streaming is not True
        self._num_prompt_tokens = self._view.num_prompt_tokens or sum(map(len, job.prompts))
        self._num_cached_tokens = 0
        self._num_output_tokens = 0
        self._system_fingerprint: dict[str, str] = {}
        """Empty until the log names its weights."""
        self._start()

    def fold(self, events: Sequence[Event]) -> list[Frame]:
        return [frame for event in events for frame in self._event(event)]

    def feed(self, event: Event) -> list[bytes]:
        """As `fold`, with each frame in one piece."""
        return [bytes(frame) for frame in self._event(event)]

    def count_values(self, events: Sequence[Event]) -> int:
        """The tokens and logprobs that folding these would write, as a measure of the work."""
        return len(events)

    def packed_body(self, status: Status) -> Packed:
        """`body` as JSON."""
        return pack(self.body(status))

    def _event(self, event: Event) -> Sequence[Frame]:
        if isinstance(event, Token):
            if event.weights:
                self._name_weights(event.weights)
            self._num_output_tokens += 1
            return self._token(event)
        if isinstance(event, Prefilled):
            if event.weights:
                self._name_weights(event.weights)
            self._num_cached_tokens += event.cached_tokens
            return self._prefilled(event)
        if isinstance(event, Finished):
            self._num_cached_tokens += event.cached_tokens
            return self._finished(event)
        if isinstance(event, Pooled):
            if event.weights:
                self._name_weights(event.weights)
            return self._pooled(event)
        return self._ended(event)

    def usage(self) -> Usage:
        """For what was fed so far. Each dialect spells it in its own way."""
        return Usage(
            self._num_prompt_tokens,
            self._num_cached_tokens,
            self._num_output_tokens,
            self._count_reasoning_tokens(),
        )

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
    def _prefilled(self, event: Prefilled) -> Sequence[Frame]: ...

    @abstractmethod
    def _token(self, event: Token) -> Sequence[Frame]: ...

    @abstractmethod
    def _finished(self, event: Finished) -> Sequence[Frame]: ...

    @abstractmethod
    def _ended(self, event: Ended) -> Sequence[Frame]: ...

    def _pooled(self, event: Pooled) -> Sequence[Frame]:
        """No job that generates has this event."""
        return []

    def _name_weights(self, weights: str) -> None:
        """A reply that was continued across weights names each of them, in order."""
        earlier = self._system_fingerprint.values()
        self._system_fingerprint = {"system_fingerprint": "+".join([*earlier, f"fp_{weights}"])}

    def _count_reasoning_tokens(self) -> int:
        return 0


def pack(value: object) -> Packed:
    """As JSON. The pieces of each Packed within it are shared, not copied."""
    inner: list[Packed] = []

    def leave_gap(part: object) -> msgspec.Raw:
        if not isinstance(part, Packed):
            raise TypeError(f"{type(part).__name__} is not JSON")
        inner.append(part)
        return msgspec.Raw(_GAP)

    first, *rest = encode(value, enc_hook=leave_gap).split(_GAP)
    pieces = [first]
    for part, text in zip(inner, rest, strict=True):
        pieces += part.pieces()
        pieces.append(text)
    return Packed(pieces)


def for_packed_log(view: bytes) -> bytes:
    """Release 1 would take a log with several events in an entry for one that has diverged."""
    fields: dict[str, Any] = msgspec.json.decode(view, type=dict[str, msgspec.Raw])
    return encode(fields | {"version": max(int(bytes(fields["version"])), PACKED_LOG_VERSION)})


def data_frame(payload: object) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def named_frame(kind: str, **fields: Any) -> bytes:
    """An event whose name is the `type` of its data."""
    return b"event: %b\n%b" % (kind.encode(), data_frame({"type": kind, **fields}))


def derived_id(prefix: str, job_id: str, *place: str | int) -> str:
    """An id for a part of a reply. It is shown to models, so it must not reveal the job's."""
    return f"{prefix}_{hashlib.sha256(encode([job_id, *place])).hexdigest()[:24]}"


def failure_message(event: Ended) -> str:
    return event.message or f"The job ended as {event.status.value}."


def failure_frame(event: Ended) -> bytes:
    """In OpenAI's shape, for a job that has not completed."""
    code = event.code or event.status.value
    return data_frame(RequestError(failure_message(event), status=500, code=code).body())
