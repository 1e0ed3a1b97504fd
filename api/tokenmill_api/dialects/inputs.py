"""The conversion of a request for vectors or scores to token ids and PoolingParams."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from tokenmill.errors import RequestError
from tokenmill.framing import Frame, cut_to_fit
from tokenmill.params import NO_SAMPLING, PoolingParams
from tokenmill.pooler import Pooler
from tokenmill_api.dialects.conversion import Prepared
from tokenmill_api.dialects.generation import Prompts
from tokenmill_api.dialects.rendering import ReplyView
from tokenmill_api.limits import MAX_INPUT_TOKENS
from tokenmill_api.prompting import openai_tokens
from tokenmill_api.prompting.ignored import Ignored, names_of
from tokenmill_api.prompting.served import ServedModel


@dataclass(frozen=True, slots=True, kw_only=True)
class Inputs:
    """What such a request asks for, in no endpoint's terms."""

    texts: Prompts
    view: ReplyView
    query: str | None = None
    """With this, each text is the second of a pair."""
    dimensions: int | None = None
    prompt_name: str | None = None
    add_special_tokens: bool | None = None
    """Stating it says that any token ids are the model's own."""
    truncate_to: int | None = None
    """Keeps this many of an input's first tokens. -1 keeps as many as fit."""
    max_text_tokens: int | None = None
    """The same for each of `texts` alone, before all else."""
    ignored: Sequence[Ignored] = ()


class _Input(NamedTuple):
    token_ids: list[int]
    second_start: int | None


def convert_inputs(asked: Inputs, model: ServedModel) -> Prepared:
    """Blocks. Raises RequestError for what this model cannot do."""
    pooler = model.card.pooler
    assert pooler
    if (asked.dimensions or 0) > pooler.width:
        message = f"'dimensions' may be at most {pooler.width} for {model.card.name!r}."
        raise RequestError(message, param="dimensions")
    writer = _InputWriter(asked, model, pooler)
    inputs, num_tokens = [], 0
    for index, text in enumerate(asked.texts.items):
        inputs.append(writer.write(index, text))
        if (num_tokens := num_tokens + len(inputs[-1].token_ids)) > MAX_INPUT_TOKENS:
            raise RequestError(
                f"A request may have at most {MAX_INPUT_TOKENS} tokens in all its inputs, and "
                f"the first {index + 1} have more. Send fewer in each request.",
                param=asked.texts.param,
            )
    pooling = PoolingParams(
        dimensions=asked.dimensions,
        skipped_tokens=writer.num_skipped_tokens,
        second_starts=tuple(start for _, start in inputs if start is not None),
    )
    view = msgspec.json.encode(msgspec.structs.replace(asked.view, ignored=names_of(asked.ignored)))
    prompts = [token_ids for token_ids, _ in inputs]
    return Prepared(prompts, NO_SAMPLING, "", view, tuple(asked.ignored), pooling)


class _InputWriter:
    def __init__(self, asked: Inputs, model: ServedModel, pooler: Pooler) -> None:
        self._asked = asked
        self._model = model
        self._lowers_case = pooler.lowers_case
        self._frame = Frame() if asked.add_special_tokens is False else model.frame
        self._limit = model.fleet_context.limit
        if asked.truncate_to is not None and asked.truncate_to != -1:
            if not len(self._frame) < asked.truncate_to <= model.card.context_length:
                span = f"from {len(self._frame) + 1} to {model.card.context_length}"
                param = "truncate_prompt_tokens"
                raise RequestError(f"'{param}' must be -1, or {span}.", param=param)
            self._limit = min(self._limit, asked.truncate_to)
        self._prompt = _prompt_for(asked.prompt_name, pooler)
        self._query = None if asked.query is None else self._tokenize(self._prompt + asked.query)
        id_lists = [each for each in asked.texts.items if not isinstance(each, str)]
        self._has_foreign_ids = bool(id_lists) and self._are_foreign(id_lists)
        gets_prompt = self._prompt and (self._has_foreign_ids or not id_lists)
        self.num_skipped_tokens = 0
        if gets_prompt and not pooler.pools_prompt:
            self.num_skipped_tokens = len(self._frame.before) + len(self._tokenize(self._prompt))

    def write(self, index: int, text: str | list[int]) -> _Input:
        frame, param = self._frame, self._asked.texts.param
        own = self._read(index, text)[: self._asked.max_text_tokens]
        first, second = (own, []) if self._query is None else (self._query, own)
        if len(first) + len(second) > (room := self._limit - len(frame)):
            if self._asked.truncate_to is None:
                raise self._too_long(index)
            first, second = cut_to_fit(first, second, room)
        token_ids = frame.around(first, second)
        if not token_ids:
            raise RequestError(f"'{param}[{index}]' holds no tokens.", param=param)
        self._model.prompts.check_ids(token_ids, param)
        return _Input(token_ids, frame.second_start(first))

    def _read(self, index: int, text: str | list[int]) -> list[int]:
        """Its tokens, without the frame."""
        if isinstance(text, str):
            return self._tokenize(self._prompt + text if self._query is None else text)
        if self._has_foreign_ids and (decoded := openai_tokens.text_of(text)) is not None:
            return self._read(index, decoded)
        if not self._has_foreign_ids and (inside := self._frame.inside(text)) is not None:
            return inside
        if self._asked.add_special_tokens:
            return text
        raise self._unreadable(index)

    def _are_foreign(self, id_lists: list[list[int]]) -> bool:
        """The model's own ids are known by their frame. Any others have to be OpenAI's."""
        if self._asked.add_special_tokens or None not in map(self._frame.inside, id_lists):
            return False
        if (index := openai_tokens.first_misfit(id_lists)) is not None:
            raise self._unreadable(index)
        return True

    def _tokenize(self, text: str) -> list[int]:
        """Of a text that is too long, only enough to show that."""
        text = self._model.prompts.head_of(text, self._limit)
        text = text.lower() if self._lowers_case else text
        return self._model.card.tokenizer.encode(text, add_special_tokens=False)

    def _too_long(self, index: int) -> RequestError:
        param = self._asked.texts.param
        what = f"'{param}[{index}]'" + ("" if self._query is None else " with the query")
        return RequestError(
            f"This model's maximum context length is {self._limit} tokens, but {what} has more. "
            "Split it, or set 'truncate' to true to keep its start.",
            param=param,
            code="context_length_exceeded",
        )

    def _unreadable(self, index: int) -> RequestError:
        param, frame = self._asked.texts.param, self._frame
        return RequestError(
            f"The token ids of '{param}' must all be this model's, which begin with "
            f"{[*frame.before]} and end with {[*frame.after]}, or all be those of OpenAI's "
            f"cl100k_base, and '{param}[{index}]' is not. For this model's ids without that "
            "frame, set 'add_special_tokens' to true.",
            param=param,
        )


def _prompt_for(name: str | None, pooler: Pooler) -> str:
    if name is None:
        return pooler.default_prompt
    if name not in pooler.prompts:
        known = ", ".join(pooler.prompts) or "none"
        message = f"'prompt_name' is {name[:64]!r}, but this model's prompts are: {known}."
        raise RequestError(message, param="prompt_name")
    return pooler.prompts[name]
