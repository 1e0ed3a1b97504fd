"""Turns schemas, patterns and grammars into the one form that a job stores, and checks it."""

import hashlib
import json
import re
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from tokenmill.catalog import ModelCard
from tokenmill.errors import GrammarError as GrammarError
from tokenmill.tokenizer import Tokenizer

# Between two JSON tokens: one space, or one line break and an indent. A model that is free to
# write whitespace may write nothing else until it runs out of tokens.
_JSON_OPTIONS = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,24}"}
_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_ONLY_JSON = re.compile(r"start: (?:answer\nanswer: )?%json (\{.*\})")
_LONGEST_CAUSE = 400
_REMEMBERED_GRAMMARS = 256  # agents and batch rows send the same schemas again and again
# llguidance reads ahead through text that leaves no choice. It gives up at about 250,000 bytes,
# but says so only at the next token.
_LONGEST_FORCED_TEXT = 200_000

# llguidance recurses along references and brackets, and a chain that overflows the stack kills
# the process. Each level opens a bracket or takes a line, so bounding those bounds the depth.
MAX_PARTS = 20_000
_STACK_BYTES = MAX_PARTS * 16_384  # address space: only a deep grammar touches much of it
_FEW_PARTS = 200  # which any thread's stack holds
_STACK_SIZE_LOCK = threading.Lock()


def json_grammar(schema: dict[str, Any] | None) -> str:
    """JSON that fits a schema. None stands for any object."""
    return _from_lark(f"start: {embedded_json(schema)}")


def embedded_json(schema: dict[str, Any] | None) -> str:
    """The same, as a fragment that can be the body of a rule in a Lark grammar."""
    # Replacing a schema's own options keeps it from having unsupported keywords ignored.
    bounded = ({"type": "object"} if schema is None else schema) | {"x-guidance": _JSON_OPTIONS}
    try:
        return "%json " + json.dumps(bounded, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"the schema is not valid JSON: {error}") from error


def regex_grammar(pattern: str) -> str:
    r"""Text that matches a pattern from end to end. `\d` stands for the ASCII digits."""
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # which llguidance would drop in silence
        raise GrammarError("the pattern ends in a lone backslash")
    try:
        return _from_lark(f"start: /{regex_to_lark(pattern, 'd')}/" if pattern else 'start: ""')
    except UnicodeError as error:
        raise GrammarError("the pattern is not valid Unicode") from error


def choice_grammar(options: Sequence[str]) -> str:
    """Exactly one of some strings."""
    if not options:
        raise GrammarError("there must be at least one option")
    # One terminal, so that a long list is work for the lexer and not for the parser.
    literals = " | ".join(json.dumps(option) for option in options if option)
    if not literals:
        return _from_lark('start: ""')
    return _from_lark(f"start: OPTION{'?' if '' in options else ''}\nOPTION: {literals}")


def lark_grammar(text: str) -> str:
    """A grammar in llguidance's dialect of Lark, or in llama.cpp's GBNF."""
    if _GBNF_ROOT.search(text):
        try:
            text = gbnf_to_lark(text)
        except Exception as error:  # the converter raises the base class
            raise GrammarError(f"invalid GBNF: {readable_cause(str(error))}") from error
    return _from_lark(text)


def is_enforceable(schema: dict[str, Any]) -> bool:
    """For a schema without parts, such as one pattern. A deep one needs a GrammarChecker."""
    grammar = json_grammar(schema)
    return count_parts(grammar) < _FEW_PARTS and not LLMatcher.validate_grammar(grammar)


def count_parts(grammar: str) -> int:
    """Its opening brackets and lines, which bound its depth."""
    return sum(map(grammar.count, ("{", "[", "(", r"\n")))


def lark_of(grammar: str) -> str:
    """The Lark text inside a job's grammar, which is what other engines take."""
    return str(json.loads(grammar)["grammars"][0]["lark_grammar"])


def schema_of(grammar: str) -> dict[str, Any] | None:
    """The schema of a job's grammar, if the grammar is that schema and no more."""
    if match := _ONLY_JSON.fullmatch(lark_of(grammar)):
        with suppress(ValueError, RecursionError):  # a client's own Lark may go on after it
            schema: dict[str, Any] = json.loads(match[1])
            return {key: value for key, value in schema.items() if key != "x-guidance"}
    return None


class GrammarChecker:
    """Compiles grammars for one model. Safe to share between threads."""

    def __init__(self, card: ModelCard) -> None:
        self._card = card
        self._passed: deque[bytes] = deque(maxlen=_REMEMBERED_GRAMMARS)

    def prepare(self) -> None:
        """Indexes the vocabulary, which the first grammar would otherwise wait for."""
        self._vocabulary()

    def check(self, grammar: str) -> None:
        """Raises GrammarError unless a worker can generate from this grammar."""
        digest = hashlib.sha256(grammar.encode(errors="surrogatepass")).digest()
        if digest not in self._passed.copy():  # another thread may be appending
            self.compile(grammar)
            self._passed.append(digest)

    def can_begin_with(self, grammar: str, token_ids: Iterable[int]) -> bool:
        """Whether any of these may be the first token."""
        mask = self.compile(grammar).compute_bitmask()
        return any(mask[token_id // 8] >> token_id % 8 & 1 for token_id in token_ids)

    def compile(self, grammar: str) -> LLMatcher:
        """A matcher at the start of the text. Slow for a large grammar, but releases the GIL."""
        parts = count_parts(grammar)
        if parts > MAX_PARTS:
            raise GrammarError(f"too large: {parts} brackets and lines, of at most {MAX_PARTS}")
        with ThreadPoolExecutor(1, thread_name_prefix="grammar") as thread:
            with _STACK_SIZE_LOCK:  # the size is one setting for all new threads
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = thread.submit(self._compile, grammar)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary(), grammar, log_level=0, limits=limits)
        # A warning means that some part of the grammar would be ignored.
        if not matcher.is_error() and (warnings := matcher.get_grammar_warnings()):
            raise GrammarError(readable_cause(warnings[0]))
        matcher.compute_bitmask()  # some limits are met only here
        if matcher.is_error():
            raise GrammarError(readable_cause(matcher.get_error()))
        if len(matcher.compute_ff_bytes()) > _LONGEST_FORCED_TEXT:
            raise GrammarError(f"too large: it dictates more than {_LONGEST_FORCED_TEXT} bytes")
        return matcher

    def _vocabulary(self) -> LLTokenizer:
        card = self._card
        return _index_vocabulary(card.tokenizer, card.vocab_size, card.eos_token_ids)


def readable_cause(message: str) -> str:
    """llguidance's message without its quotation of the grammar, on one short line."""
    if message.startswith("NoExtension"):
        return "no text can complete the grammar"
    message = message.replace("Enable 'coerce_one_of' option to approximate oneOf with", "Use")
    message = re.split(r"\n +\d+ \| |; following special tokens|\n<", message, maxsplit=1)[0]
    message = re.sub(r"^at [\d(): ]+failed to compile JSON schema: ", "", message)
    message = " ".join(message.split())
    return message if len(message) <= _LONGEST_CAUSE else message[:_LONGEST_CAUSE] + "..."


def _from_lark(text: str) -> str:
    return json.dumps({"grammars": [{"lark_grammar": text}]})


@lru_cache(maxsize=16)
def _index_vocabulary(tokenizer: Tokenizer, size: int, eos_ids: frozenset[int]) -> LLTokenizer:
    """Covers the model's ids and the tokenizer's, whichever reach further."""
    eos = sorted(token_id for token_id in eos_ids if token_id < size) or None
    definition = tokenizer.definition
    try:
        try:
            return LLTokenizer(definition, n_vocab=size, eos_token=eos)
        except ValueError:
            return LLTokenizer(definition, eos_token=eos)
    except ValueError as error:
        cause = readable_cause(str(error))
        raise GrammarError(f"this model's tokenizer cannot follow a grammar: {cause}") from error
