"""Translates the parameters that all three endpoints share."""

from typing import Any, ClassVar

from pydantic.json_schema import SkipJsonSchema

from tokenmill.errors import RequestError
from tokenmill.old_names import old_method
from tokenmill_api.dialects.base import Body
from tokenmill_api.dialects.generation import Delivery, Generation, Length, Prompts, Sampling
from tokenmill_api.dialects.openai.chunks import ChunkView
from tokenmill_api.dialects.openai.fields import SharedFields
from tokenmill_api.dialects.rendering import VIEW_VERSION, ReplyView
from tokenmill_api.prompting.constraints import OutputFormat
from tokenmill_api.prompting.conversation import Conversation
from tokenmill_api.prompting.served import ServedModel


class OpenAIRequest(SharedFields, Body):
    # Only Responses acts on these three.
    background: SkipJsonSchema[bool] = False
    store: SkipJsonSchema[bool] = False
    previous_response_id: SkipJsonSchema[str | None] = None

    convert: ClassVar = old_method("tokenmill_api.compat.dialects:Request.convert")
    check_repeats: ClassVar = old_method("tokenmill_api.compat.dialects:Request.check_repeats")

    def delivery(self) -> Delivery:
        return Delivery(
            model=self.model,
            is_streamed=self.stream,
            is_background=self.background,
            is_stored=self.store and "store" not in self.hints,
            continues=self.previous_response_id,
            cache_key=self.prompt_cache_key or "",
        )

    def generation(
        self,
        prompt: Prompts | Conversation,
        *,
        length: Length,
        output: OutputFormat | None,
        view: ReplyView,
        logprobs: int | None,
        echo_logprobs: int | None = None,
    ) -> Generation:
        """Takes what each endpoint states in its own way. Logprobs are None or the alternatives."""
        return Generation(
            prompt=prompt,
            length=length,
            view=view,
            sampling=self._sampling(logprobs, echo_logprobs),
            output=output,
            add_special_tokens=self.add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            cache_salt=self.cache_salt,
        )

    def reply_length(self, model: ServedModel, param: str, stated: int | None) -> Length:
        """For a reply to messages."""
        if stated == 0 and self.prompt_logprobs is None:
            message = f"'{param}' must be at least 1, unless 'prompt_logprobs' is set."
            raise RequestError(message, param=param)
        return Length(param, stated, model.default_max_tokens)

    def token_view_fields(self) -> dict[str, Any]:
        return {
            "prompt_logprobs": self.prompt_logprobs,
            "return_token_ids": self.return_token_ids,
            "tokens_as_ids": self.return_tokens_as_token_ids,
        }

    def chunk_view(self, echo: list[str | None], *, include_reasoning: bool = True) -> ChunkView:
        return ChunkView(
            version=VIEW_VERSION,
            include_reasoning=include_reasoning,
            **self.token_view_fields(),
            include_usage=self.stream_options.include_usage,
            continuous_usage=self.stream_options.continuous_usage_stats,
            echo=echo,
        )

    def _sampling(self, logprobs: int | None, echo_logprobs: int | None) -> Sampling:
        if self.best_of not in (None, 1, self.n):
            message = "'best_of' must equal 'n': no choice is generated only to be dropped."
            raise RequestError(message, param="best_of")
        scored = [count for count in (self.prompt_logprobs, echo_logprobs) if count is not None]
        return Sampling(
            n=self.n,
            seed=self.seed,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={_token_id(key): value for key, value in self.logit_bias.items()},
            allowed_token_ids=self.allowed_token_ids or (),
            bad_words=self.bad_words,
            logits_processor_args=self.logits_processor_args,
            min_tokens=self.min_tokens,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            logprobs=logprobs,
            prompt_logprobs=max(scored, default=None),
            logprobs_mode="raw" if self.logprobs_mode.startswith("raw") else "processed",
        )


def _token_id(key: str) -> int:
    if not (key.isascii() and key.removeprefix("-").isdigit() and len(key) < 20):
        message = f"The keys of 'logit_bias' must be token ids, and {key[:32]!r} is none."
        raise RequestError(message, param="logit_bias")
    return int(key)
