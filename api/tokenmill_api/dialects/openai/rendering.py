"""What all three endpoints can be asked to tell about tokens, beside a reply's text."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from tokenmill.events import Event, Prefilled
from tokenmill.jobs import Status
from tokenmill_api.dialects.openai.logprobs import LogprobWriter
from tokenmill_api.dialects.openai.packing import PackedList
from tokenmill_api.dialects.rendering import Packed, Renderer, ReplyView, pack


class TokenView(ReplyView, frozen=True, kw_only=True):
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    tokens_as_ids: bool = False


class TokenRenderer(Renderer):
    _view: TokenView

    def body(self, status: Status) -> dict[str, Any]:
        return self.packed_body(status).unpack()

    def packed_body(self, status: Status) -> Packed:
        return pack(self._outline(status))

    def count_values(self, events: Sequence[Event]) -> int:
        params = self._job.params
        count = len(events) * (1 if params.logprobs is None else params.logprobs + 2)
        if self._shows_prompts():
            read = (self._job.prompts[each.prompt] for each in events if type(each) is Prefilled)
            count += sum(map(len, read)) * ((params.prompt_logprobs or 0) + params.n)
        return count

    @abstractmethod
    def _outline(self, status: Status) -> dict[str, Any]:
        """The body, with its long parts packed."""

    def _start(self) -> None:
        self._logprobs = LogprobWriter(self._tokenizer, tokens_as_ids=self._view.tokens_as_ids)

    def _shows_prompts(self) -> bool:
        return self._view.return_token_ids or self._view.prompt_logprobs is not None

    def _prompt_fields(self, event: Prefilled) -> dict[str, Any]:
        """What a request can ask to be told about a prompt."""
        prompt, count = self._job.prompts[event.prompt], self._view.prompt_logprobs
        fields: dict[str, Any] = {}
        if self._view.return_token_ids:
            fields["prompt_token_ids"] = PackedList(prompt)
        if count is not None:
            scored = self._logprobs.each_of_prompt(prompt, event.logprobs or (), count)
            fields["prompt_logprobs"] = PackedList(scored)
        return fields
