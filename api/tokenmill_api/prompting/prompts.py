"""Turns a prompt into token ids that fit the model's context."""

from collections.abc import Collection

from tokenmill.errors import RequestError
from tokenmill.tokenizer import Tokenizer

_SLICE_LENGTH = 16384
_TOKENS_ADDED_BY_A_CUT = 32
"""At most. A cut changes only how the word that it falls in is split."""
_USUAL_TOKEN_LENGTH = 6


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, *, vocab_size: int, context_length: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._context_length = context_length
        bare = tokenizer.encode("a", add_special_tokens=False)
        first = tokenizer.encode("a", add_special_tokens=True)[:1]
        self._bos = first if first != bare[:1] else []

    def encode(
        self,
        prompt: str | list[int],
        *,
        param: str,
        add_special_tokens: bool,
        keep: int | None = None,
    ) -> list[int]:
        """`keep` cuts the prompt to that many of its last tokens. Text keeps its BOS."""
        if isinstance(prompt, str):
            token_ids = self._encode_text(prompt, param, add_special_tokens, keep)
        else:
            token_ids = prompt[-keep:] if keep else prompt
        if not token_ids:
            raise RequestError(f"'{param}' holds no tokens.", param=param)
        if len(token_ids) > self._context_length:
            raise self._too_long(str(len(token_ids)), param)
        self.check_ids(token_ids, param)
        return token_ids

    def tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """With one BOS, also when both the text and the tokenizer supply it."""
        token_ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        is_doubled = add_special_tokens and self._bos and token_ids[:2] == self._bos * 2
        return token_ids[1:] if is_doubled else token_ids

    def fits(self, text: str, num_tokens: int, *, add_special_tokens: bool) -> bool:
        if self._start_of_tail(text, num_tokens):
            return False
        return len(self.tokenize(text, add_special_tokens=add_special_tokens)) <= num_tokens

    def head_of(self, text: str, num_tokens: int) -> str:
        """A start of the text that surely has more tokens than this, or else all of it."""
        return text[: self._length_with(text, num_tokens, from_end=False)]

    def check_ids(self, token_ids: Collection[int], param: str) -> None:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._vocab_size:
            raise RequestError(
                f"'{param}' holds a token id outside the vocabulary, which runs from 0 to "
                f"{self._vocab_size - 1}.",
                param=param,
            )

    def _encode_text(self, text: str, param: str, special: bool, keep: int | None) -> list[int]:
        start = self._start_of_tail(text, keep or self._context_length)
        if start and not keep:
            raise self._too_long(f"more than {self._context_length}", param)
        token_ids = self.tokenize(text[start:], add_special_tokens=special)
        if not keep or len(token_ids) <= keep:
            return token_ids
        opening = self.tokenize(text[:256], add_special_tokens=special)[:1]
        bos = self._bos if opening == self._bos and keep > 1 else []
        return bos + token_ids[len(bos) - keep :]

    def _start_of_tail(self, text: str, num_tokens: int) -> int:
        """Where an end of the text begins that surely has more tokens than this, or else 0."""
        return len(text) - self._length_with(text, num_tokens, from_end=True)

    def _length_with(self, text: str, num_tokens: int, *, from_end: bool) -> int:
        """Of a part of the text that surely has more tokens than this, or else of the whole.

        So the work spent on a huge text depends on the context's length and not on its own.
        """
        if len(text) <= max(_SLICE_LENGTH, num_tokens * _USUAL_TOKEN_LENGTH):
            return len(text)
        found = 0
        for length in range(_SLICE_LENGTH, len(text), _SLICE_LENGTH):
            start = len(text) - length if from_end else length - _SLICE_LENGTH
            piece = text[start : start + _SLICE_LENGTH]
            found += len(self._tokenizer.encode(piece, add_special_tokens=False))
            found -= _TOKENS_ADDED_BY_A_CUT
            if found > num_tokens:
                return length
        return len(text)

    def _too_long(self, count: str, param: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self._context_length} tokens, but "
            f"'{param}' has {count} tokens.",
            param=param,
            code="context_length_exceeded",
        )
