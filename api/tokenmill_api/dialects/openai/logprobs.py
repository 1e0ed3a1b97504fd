"""Logprobs in the shapes that the endpoints return. The log holds only ids and values."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any

from tokenmill.events import Logprobs
from tokenmill.tokenizer import Tokenizer

_Decoder = codecs.getincrementaldecoder("utf-8")


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, *, tokens_as_ids: bool) -> None:
        self._bytes_of = tokenizer.token_bytes
        self._tokens_as_ids = tokens_as_ids

    def entry(self, token_id: int, logprobs: Logprobs) -> dict[str, Any]:
        """For chat and Responses."""
        top = zip(logprobs.top_ids, logprobs.top_logprobs, strict=True)
        entry = self._described(token_id, logprobs.logprob)
        entry["top_logprobs"] = [self._described(*alternative) for alternative in top]
        return entry

    def name(self, token_id: int) -> str:
        """A token's text. Part of a character is spelled in bytes, as OpenAI does."""
        if self._tokens_as_ids:
            return f"token_id:{token_id}"
        raw = self._bytes_of(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def by_name(self, token_id: int, logprobs: Logprobs, count: int) -> dict[str, float]:
        """For completions: `count` alternatives and the token itself, which keeps its name."""
        own_name = self.name(token_id)
        named: dict[str, float] = {}
        for top_id, value in zip(logprobs.top_ids[:count], logprobs.top_logprobs, strict=False):
            name = self.name(top_id)
            if top_id != token_id and (name == own_name or name in named):
                name = f"token_id:{top_id}"
            named[name] = value
        named[own_name] = logprobs.logprob
        return named

    def of_prompt(
        self, prompt: Sequence[int], scores: Sequence[Logprobs], count: int
    ) -> list[dict[str, Any] | None]:
        return list(self.each_of_prompt(prompt, scores, count))

    def each_of_prompt(
        self, prompt: Sequence[int], scores: Sequence[Logprobs], count: int
    ) -> Iterator[dict[str, Any] | None]:
        """vLLM's `prompt_logprobs`. Nothing predicts the first token."""
        yield None
        for token_id, logprobs in zip(prompt[1:], scores, strict=True):
            yield self._by_id(token_id, logprobs, count)

    def _by_id(self, token_id: int, logprobs: Logprobs, count: int) -> dict[str, Any]:
        values = logprobs.top_logprobs
        ranked = [(token_id, logprobs.logprob, logprobs.rank)]
        ranked += [
            (top_id, value, values.index(value) + 1)
            for top_id, value in zip(logprobs.top_ids[:count], values, strict=False)
            if top_id != token_id
        ]
        return {
            str(id_): {"logprob": value, "rank": rank or None, "decoded_token": self.name(id_)}
            for id_, value, rank in ranked
        }

    def _described(self, token_id: int, logprob: float) -> dict[str, Any]:
        raw = list(self._bytes_of(token_id))
        return {"token": self.name(token_id), "logprob": logprob, "bytes": raw}


class Offsets:
    """Where each token of a text begins, in characters. A character's tokens share its offset."""

    def __init__(self, tokenizer: Tokenizer, start: int = 0) -> None:
        self._bytes_of = tokenizer.token_bytes
        self._decoder = _Decoder("replace")
        self.position = start

    def advance(self, token_id: int) -> int:
        offset = self.position
        self.position += len(self._decoder.decode(self._bytes_of(token_id)))
        return offset
