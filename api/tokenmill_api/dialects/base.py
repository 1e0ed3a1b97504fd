"""What a dialect is: a schema that translates itself, a renderer, and a shape for errors."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from tokenmill.errors import RequestError
from tokenmill.jobs import Job
from tokenmill.pooler import Task
from tokenmill.tokenizer import Tokenizer
from tokenmill_api.dialects.conversion import Prepared, convert, count_tokens
from tokenmill_api.dialects.generation import Delivery, Generation
from tokenmill_api.dialects.inputs import Inputs, convert_inputs
from tokenmill_api.dialects.rendering import Renderer, data_frame
from tokenmill_api.dialects.validation import Fields
from tokenmill_api.prompting.ignored import Ignored
from tokenmill_api.prompting.served import ServedModel


class Body(Fields):
    """The schema of an endpoint's request. All of its fields are the dialect's own."""

    task: ClassVar[Task] = "generate"
    """What its model must do."""

    _hinted: Sequence[Ignored] = ()

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        request, hinted = cls.parse_with_hints(body)
        request._hinted = hinted
        return request

    @abstractmethod
    def delivery(self) -> Delivery: ...

    @abstractmethod
    def translate(
        self, model: ServedModel, history: Sequence[dict[str, Any]]
    ) -> Generation | Inputs:
        """`history` holds the items of the stored reply that the request continues."""

    def prepare(self, model: ServedModel, history: Sequence[dict[str, Any]]) -> Prepared:
        asked = self._asked(model, history)
        return convert_inputs(asked, model) if isinstance(asked, Inputs) else convert(asked, model)

    def count_tokens(
        self, model: ServedModel, history: Sequence[dict[str, Any]]
    ) -> tuple[int, list[Ignored]]:
        """Those of its prompt, for a dialect that takes conversations."""
        asked = self._asked(model, history)
        assert isinstance(asked, Generation)
        return count_tokens(asked, model)

    def with_items(self, items: Mapping[str, dict[str, Any]]) -> Self:
        """With the stored items that its delivery refers to."""
        return self

    def as_batch_row(self) -> Self:
        """Without what asks for its job to be kept, since a row's goes once it has ended."""
        return self

    def _asked(self, model: ServedModel, history: Sequence[dict[str, Any]]) -> Generation | Inputs:
        model.check_task(self.task)
        asked = self.translate(model, history)
        return replace(asked, ignored=[*self._hinted, *asked.ignored])


@dataclass(frozen=True, slots=True)
class Counting:
    """A dialect's route that answers with the number of a prompt's tokens, as `input_tokens`."""

    url: str
    request_type: type[Body]
    envelope: Mapping[str, str]
    """The answer's other fields."""


def _error_chunk(error: RequestError, number: int) -> bytes:
    return data_frame(error.body())


@dataclass(frozen=True, slots=True)
class Dialect:
    url: str
    request_type: type[Body]
    renderer_type: type[Renderer]
    error_body: Callable[[RequestError], dict[str, Any]] = RequestError.body
    """For every error at `url` or below it, and for a batch's failed rows."""
    error_frame: Callable[[RequestError, int], bytes] = _error_chunk
    """Breaks off a stream whose job goes on. It takes the number of the frame that was next."""
    counting: Counting | None = None

    def parse(self, body: dict[str, Any]) -> Body:
        """The checks that are cheap and need no model."""
        return self.request_type.parse(body)

    def prepare(
        self, request: Body, model: ServedModel, history: Sequence[dict[str, Any]] = ()
    ) -> Prepared:
        """Blocks."""
        return request.prepare(model, history)

    def renderer(
        self, job: Job, view: bytes, tokenizer: Tokenizer, *, streaming: bool | None = None
    ) -> Renderer:
        """`streaming` is True when only frames are wanted, and False when only the body is."""
        return self.renderer_type(job, view, tokenizer, streaming)
