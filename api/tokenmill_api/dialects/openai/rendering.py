"""What all three endpoints can be asked to tell about tokens, beside a reply's text."""

from typing import Any

from tokenmill.events import Prefilled
from tokenmill_api.dialects.openai.logprobs import LogprobWriter
from tokenmill_api.dialects.rendering import Renderer, ReplyView


class TokenView(ReplyView, frozen=True, kw_only=True):
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    tokens_as_ids: bool = False


class TokenRenderer(Renderer):
    _view: TokenView

    def _start(self) -> None:
        self._logprobs = LogprobWriter(self._tokenizer, tokens_as_ids=self._view.tokens_as_ids)

    def _prompt_fields(self, event: Prefilled) -> dict[str, Any]:
        """What a request can ask to be told about a prompt."""
        prompt, count = self._job.prompts[event.prompt], self._view.prompt_logprobs
        fields: dict[str, Any] = {"prompt_token_ids": prompt} if self._view.return_token_ids else {}
        if count is not None:
            fields["prompt_logprobs"] = self._logprobs.of_prompt(
                prompt, event.logprobs or (), count
            )
        return fields
