"""What a dialect is, and the one conversion from a request to SamplingParams."""

import secrets
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from pydantic.json_schema import SkipJsonSchema

from tokenmill.errors import RequestError
from tokenmill.jobs import Job
from tokenmill.params import SamplingParams
from tokenmill.tokenizer import Tokenizer
from tokenmill_api.dialects.openai.fields import SharedFields
from tokenmill_api.dialects.rendering import Renderer, View
from tokenmill_api.limits import MAX_CHOICES, MAX_REPEATED_VALUES
from tokenmill_api.prompting.served import ServedModel

__all__ = ["Dialect", "Length", "Prepared", "Renderer", "Request"]


@dataclass(frozen=True, slots=True)
class Prepared:
    prompts: list[list[int]]
    params: SamplingParams
    cache_salt: str
    view: bytes
    """All that rendering needs beyond the job. It is stored with it."""


class Length(NamedTuple):
    """The limit on a reply's tokens, as one endpoint states it."""

    param: str
    stated: int | None
    default: int | None
    """None is all that the context has room for."""


class Request(SharedFields):
    # Only Responses takes these three. The other endpoints refuse all but these values.
    background: SkipJsonSchema[bool] = False
    store: SkipJsonSchema[bool] = False
    previous_response_id: SkipJsonSchema[str | None] = None

    @abstractmethod
    def prepare(self, model: ServedModel, history: Sequence[dict[str, Any]]) -> Prepared: ...

    def convert(
        self,
        model: ServedModel,
        prompts: Sequence[str | list[int]],
        *,
        param: str,
        length: Length,
        grammar: str | None,
        logprobs: int | None,
        echo_logprobs: int | None = None,
        has_text: bool = True,
        view: View,
    ) -> Prepared:
        """`param` is where the prompts came from. `logprobs` is None or the alternatives.

        Stops end text, so they have nothing to end in a reply that is only calls.
        """
        self._check_choices(len(prompts))
        keep = self._tokens_to_keep(length, model.card.context_length)
        special = self.add_special_tokens
        encoded = [
            model.prompts.encode(prompt, param=param, add_special_tokens=special, keep=keep)
            for prompt in prompts
        ]
        scored = [count for count in (self.prompt_logprobs, echo_logprobs) if count is not None]
        params = SamplingParams(
            max_tokens=self._max_tokens(length, encoded, param, model.card.context_length),
            seed=secrets.randbits(64) if self.seed is None else self.seed % 2**64,
            n=self.n,
            **self._filters(model),
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            **self._token_rules(model, grammar),
            grammar=grammar,
            processors=self._processors(model),
            min_tokens=self.min_tokens,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            ignore_eos=self.ignore_eos,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            logprobs=logprobs,
            prompt_logprobs=max(scored, default=None),
            logprobs_mode="raw" if self.logprobs_mode.startswith("raw") else "processed",
        )
        if not has_text:
            params = msgspec.structs.replace(params, stop=(), stop_token_ids=())
        return Prepared(encoded, params, self.cache_salt, msgspec.json.encode(self._fill(view)))

    def _fill(self, view: View) -> View:
        return msgspec.structs.replace(
            view,
            include_usage=self.stream_options.include_usage,
            continuous_usage=self.stream_options.continuous_usage_stats,
            prompt_logprobs=self.prompt_logprobs,
            return_token_ids=self.return_token_ids,
            tokens_as_ids=self.return_tokens_as_token_ids,
        )

    def _check_choices(self, num_prompts: int) -> None:
        if self.best_of not in (None, 1, self.n):
            message = "'best_of' must equal 'n': no choice is generated only to be dropped."
            raise RequestError(message, param="best_of")
        if num_prompts * self.n > MAX_CHOICES:
            message = f"'n' times the number of prompts may be at most {MAX_CHOICES}."
            raise RequestError(message, param="n")

    def check_repeats(self, num_values: int) -> None:
        """For what every choice repeats, which costs a worker nothing but holds the event loop."""
        if (self.n - 1) * num_values > MAX_REPEATED_VALUES:
            message = "'n' is too high for a reply in which every choice repeats so long a prompt."
            raise RequestError(message, param="n")

    def _tokens_to_keep(self, length: Length, context_length: int) -> int | None:
        keep = self.truncate_prompt_tokens
        if keep == -1:
            return max(1, context_length - (1 if length.stated is None else length.stated))
        if keep is not None and not 1 <= keep <= context_length:
            raise RequestError(
                f"'truncate_prompt_tokens' must be -1, or from 1 to {context_length}.",
                param="truncate_prompt_tokens",
            )
        return keep

    def _max_tokens(
        self, length: Length, prompts: list[list[int]], param: str, context_length: int
    ) -> int:
        longest = max(map(len, prompts))
        needed = 1 if length.stated is None else length.stated
        if longest + needed > context_length:
            raise RequestError(
                f"This model's maximum context length is {context_length} tokens, but '{param}' "
                f"has {longest} tokens, which leaves no room for {needed} more ('{length.param}').",
                param=param if longest == context_length else length.param,
                code="context_length_exceeded",
            )
        max_tokens = length.stated
        if max_tokens is None:
            room = context_length - min(map(len, prompts))
            max_tokens = min(room, max(length.default or room, self.min_tokens))
        if self.min_tokens > max_tokens:
            message = f"'min_tokens' is above the {max_tokens} tokens that the reply may have."
            raise RequestError(message, param="min_tokens")
        return max_tokens

    def _filters(self, model: ServedModel) -> dict[str, Any]:
        stated = {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
        }
        filters = model.sampling_defaults | {k: v for k, v in stated.items() if v is not None}
        if not 0 <= filters.get("top_k", 0) < model.card.vocab_size:
            filters["top_k"] = 0
        if filters.get("top_p") == 0:  # only the best token, which survives every filter
            filters |= {"top_p": 1.0, "top_k": 1}
        return filters

    def _token_rules(self, model: ServedModel, grammar: str | None) -> dict[str, Any]:
        bias = {_token_id(key): value for key, value in self.logit_bias.items()}
        allowed = tuple(sorted(set(self.allowed_token_ids or ())))
        model.prompts.check_ids(bias, "logit_bias")
        model.prompts.check_ids(allowed, "allowed_token_ids")
        model.prompts.check_ids(self.stop_token_ids, "stop_token_ids")
        bad_words = _spellings(self.bad_words, model.card.tokenizer)
        if allowed and bad_words and {(token_id,) for token_id in allowed} <= set(bad_words):
            message = "'bad_words' bans every token in 'allowed_token_ids'."
            raise RequestError(message, param="bad_words")
        if allowed and grammar and not model.grammars.can_begin_with(grammar, allowed):
            message = "'allowed_token_ids' has no token that the output format can begin with."
            raise RequestError(message, param="allowed_token_ids")
        return {
            "logit_bias": bias,
            "allowed_token_ids": allowed or None,
            "bad_words": bad_words,
            "stop_token_ids": tuple(self.stop_token_ids),
        }

    def _processors(self, model: ServedModel) -> dict[str, dict[str, Any]]:
        param, checked = "logits_processor_args", {}
        for name, arguments in self.logits_processor_args.items():
            if name not in model.plugins:
                installed = ", ".join(sorted(model.plugins)) or "none"
                message = f"'{param}' names {name[:64]!r}, but the installed ones are: {installed}."
                raise RequestError(message, param=param)
            try:
                checked[name] = model.plugins[name].check(arguments, model.card)
            except ValueError as error:
                raise RequestError(f"Invalid '{param}.{name}': {error}", param=param) from None
        return checked


@dataclass(frozen=True, slots=True)
class Dialect:
    url: str
    request_type: type[Request]
    renderer_type: type[Renderer]

    def parse(self, body: dict[str, Any]) -> Request:
        """The checks that are cheap and need no model."""
        return self.request_type.parse(body)

    def prepare(
        self, request: Request, model: ServedModel, history: Sequence[dict[str, Any]] = ()
    ) -> Prepared:
        """Blocks. `history` holds the items behind a Responses `previous_response_id`."""
        return request.prepare(model, history)

    def renderer(
        self, job: Job, view: bytes, tokenizer: Tokenizer, *, streaming: bool | None = None
    ) -> Renderer:
        """`streaming` is True when only frames are wanted, and False when only the body is."""
        return self.renderer_type(job, view, tokenizer, streaming)


def _token_id(key: str) -> int:
    if not (key.isascii() and key.removeprefix("-").isdigit() and len(key) < 20):
        message = f"The keys of 'logit_bias' must be token ids, and {key[:32]!r} is none."
        raise RequestError(message, param="logit_bias")
    return int(key)


def _spellings(words: list[str], tokenizer: Tokenizer) -> tuple[tuple[int, ...], ...]:
    """A word has other tokens in the middle of a sentence, where a space leads it."""
    stripped = (word.lstrip() for word in words)
    texts = [text for word in stripped if word for text in (word, f" {word}")]
    texts += [word for word in words if word.isspace()]
    encoded = (tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts)
    return tuple(dict.fromkeys(filter(None, encoded)))
