"""Turns one choice's tokens into text, and decides where the choice ends."""

import codecs

from tokenmill.events import Finished
from tokenmill.params import SamplingParams
from tokenmill.tokenizer import Tokenizer
from tokenmill_worker.text.stops import StopStrings


class OutputRules:
    """What all the choices of a job have in common."""

    def __init__(
        self, params: SamplingParams, tokenizer: Tokenizer, eos_token_ids: frozenset[int]
    ) -> None:
        self.token_bytes = tokenizer.token_bytes
        self.silent_ids = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self.eos_ids = frozenset() if params.ignore_eos else eos_token_ids
        self.ending_ids = self.eos_ids.union(params.stop_token_ids)
        self.stops = StopStrings(params.stop)
        self.include_stop = params.include_stop_str_in_output
        self.min_tokens = params.min_tokens


class Output:
    """A pure function of the tokens pushed, so pushing a log's tokens again rebuilds it.

    Bytes that can be no character become U+FFFD. A character that the end cuts short is dropped.
    """

    __slots__ = ("_choice", "_held", "_partial", "_rules", "finished", "max_tokens", "token_ids")

    def __init__(self, rules: OutputRules, choice: int, max_tokens: int) -> None:
        self._rules = rules
        self._choice = choice
        self._partial = b""  # the start of a character
        self._held = ""  # the start of a stop string, perhaps
        self.max_tokens = max_tokens
        self.token_ids: list[int] = []
        self.finished = None if max_tokens > 0 else Finished(choice, "length")

    @property
    def num_tokens_left(self) -> int:
        """The most that may still be pushed."""
        return 0 if self.finished else self.max_tokens - len(self.token_ids)

    def push(self, token_id: int) -> str:
        """The text that this token releases. Sets `finished` if it is the last."""
        rules = self._rules
        self.token_ids.append(token_id)
        if token_id in rules.ending_ids:
            stop = None if token_id in rules.eos_ids else token_id
            self.finished = Finished(self._choice, "stop", stop)
            return self._held + (self._decode(token_id) if rules.include_stop else "")
        text = self._decode(token_id)
        if self._held or rules.stops.may_start_in(text):
            text = self._screen(text)
        if self.finished is None and len(self.token_ids) >= self.max_tokens:
            self.finished = Finished(self._choice, "length")
            return text + self._held
        return text

    def _decode(self, token_id: int) -> str:
        if token_id in self._rules.silent_ids:
            return ""
        data = self._partial + self._rules.token_bytes(token_id)
        text, num_used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[num_used:]
        return text

    def _screen(self, new_text: str) -> str:
        rules = self._rules
        text = self._held + new_text
        may_stop = len(self.token_ids) > rules.min_tokens
        if may_stop and (match := rules.stops.find(text, len(self._held))):
            start, stop = match
            self.finished = Finished(self._choice, "stop", stop)
            return text[: start + len(stop) if rules.include_stop else start]
        num_safe = rules.stops.num_safe(text)
        self._held = text[num_safe:]
        return text[:num_safe]
