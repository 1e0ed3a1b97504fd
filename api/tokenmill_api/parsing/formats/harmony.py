"""Harmony, of gpt-oss. A reply is a series of messages, whose headers say what each one is.

The maker's library reads token ids of a vocabulary that it downloads, so it is not used.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

from tokenmill_api.parsing.collector import CallCollector
from tokenmill_api.parsing.formats.base import Demand, Format, Message
from tokenmill_api.parsing.markup.json_parts import JSON_ARGUMENTS
from tokenmill_api.parsing.markup.lark import Lark, quote
from tokenmill_api.parsing.markup.parts import NAME, Series
from tokenmill_api.parsing.reader import Reader
from tokenmill_api.parsing.scanner import Mismatch, Reading, Scanner
from tokenmill_api.parsing.syntax import CallFormat, CallSyntax, Kind, Piece, Syntax, ThoughtTags

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_BREAKS = (*_ENDS, _START, _CHANNEL)
_NEXT = f"<|end|>{_START}assistant"
_FINAL = f"{_CHANNEL}final{_MESSAGE}"
_RECIPIENT = re.compile(r"to=(?!assistant\b)(?:functions\.)?([^\s<]+)")
_HEADER_FIELD = re.compile(r"<\|\w+\|>[a-z]*|to=[^\s<]*")
_CALLS = CallFormat(opener=f"{_CHANNEL}commentary to=functions.", closer="<|call|>")


class _MessageReader:
    def __init__(self, syntax: Syntax) -> None:
        self._is_answer_held = syntax.is_answer_held
        self._scanner = Scanner()
        calls = syntax.calls or CallSyntax(format=_CALLS, names=())
        self._calls = CallCollector(calls, self._scanner)
        self._pieces: list[Piece] = []
        self._kind: Kind | None = None
        """Of the message whose body is being read."""
        self._shown: set[Kind] = set()
        self._is_new_message = True
        self.is_done = syntax.reasoning == "off" and not syntax.calls
        self._reading = self._read(is_thought_open=syntax.reasoning == "open")

    @property
    def is_thinking(self) -> bool:
        return self._kind is Kind.REASONING

    @property
    def is_in_arguments(self) -> bool:
        return self._calls.is_in_arguments

    def feed(self, text: str) -> list[Piece]:
        if self.is_done:
            return [Piece(Kind.TEXT, text)] if text else []
        self._scanner.add(text)
        self.is_done = next(self._reading, True) is True
        pieces, self._pieces = self._pieces + self._calls.pop_pieces(), []
        return pieces

    def finish(self) -> list[Piece]:
        rest = self._scanner.unread
        if self._kind is None:
            self._show_stray_text(self._scanner.pop_read())
            return self._pieces
        if self._kind is Kind.CALL and not self._calls.is_released:
            self._kind, rest = Kind.TEXT, self._scanner.pop_read() + rest
        if self._kind is not Kind.CALL:
            self._show(rest)
        return self._pieces

    def _read(self, *, is_thought_open: bool) -> Reading[None]:
        scanner = self._scanner
        self._kind = Kind.REASONING if is_thought_open else Kind.TEXT
        while True:
            if (yield from scanner.sees(_START, _CHANNEL, "to=functions.")):
                yield from self._read_header()
            if self._kind is Kind.TEXT and self._is_answer_held:
                self._show(scanner.take(len(scanner.unread)))
                return
            if self._kind is not Kind.CALL:
                yield from scanner.copy_until(_BREAKS, self._show)
                self._pieces += [Piece(Kind.REASONING, "")] * self.is_thinking
            self._kind = None
            self._calls.expect_another()
            yield from scanner.accept(*_ENDS)
            scanner.pop_read()
            self._is_new_message = True
            if not (yield from scanner.sees(_START, _CHANNEL, *_ENDS)):
                self._kind = Kind.TEXT

    def _read_header(self) -> Reading[None]:
        """Reads the arguments too, if it is a call's."""
        self._kind = None
        parts: list[str] = []
        end = yield from self._scanner.copy_until((_MESSAGE, *_ENDS), parts.append)
        header = "".join(parts)
        if end != _MESSAGE:
            self._show_stray_text(header)
            return
        self._scanner.take(len(end))
        if not (recipient := _RECIPIENT.search(header)):
            self._kind = Kind.REASONING if f"{_CHANNEL}analysis" in header else Kind.TEXT
            return
        self._kind = Kind.CALL
        with suppress(Mismatch):
            self._calls.name(recipient[1])
            yield from JSON_ARGUMENTS.read(self._scanner, self._calls)
        self._pieces += self._calls.pop_pieces()
        if not self._calls.is_released:
            self._kind = Kind.TEXT
            self._show(self._scanner.pop_read())

    def _show_stray_text(self, header: str) -> None:
        """A header may never end: it was cut short, or the model wrote its answer into it."""
        self._kind = Kind.TEXT
        text = _HEADER_FIELD.sub("", header).strip()
        self._show("" if any(word.startswith(text) for word in ("to", "json")) else text)

    def _show(self, text: str) -> None:
        """Two messages of one kind are kept apart by a line break."""
        if text and self._kind:
            gap = "\n" * (self._is_new_message and self._kind in self._shown)
            self._pieces.append(Piece(self._kind, gap + text))
            self._shown.add(self._kind)
            self._is_new_message = False


class _Harmony(Format):
    def reader(self, syntax: Syntax) -> Reader:
        return _MessageReader(syntax)

    def markers(self, *, with_calls: bool) -> tuple[str, ...]:
        return (*_BREAKS, _CONSTRAIN, _MESSAGE)

    def history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A message has one call, and a result is named after the call that stands before it."""
        turns: list[list[Message]] = []
        unanswered: dict[str, list[list[Message]]] = {}
        for message in messages:
            if message.get("tool_calls"):
                unanswered = {}
                for each in _one_for_each_call(message):
                    turns.append([each])
                    unanswered.setdefault(each["tool_calls"][0]["id"], []).append(turns[-1])
            elif message["role"] == "tool" and unanswered.get(message.get("tool_call_id", "")):
                unanswered[message.get("tool_call_id", "")].pop(0).append(message)
            else:
                turns.append([message])
        return [message for turn in turns for message in turn]

    def grammar(self, lark: Lark, demand: Demand) -> str:
        """The token that ends a call also ends the reply, so there is never a second."""
        text = lark.text_without(*_BREAKS)
        said = lark.between("", text, _NEXT, may_be_empty=True)
        options = [self._call_rule(lark, demand)] if demand.functions else []
        if demand.schema is not None and not demand.is_required:
            options.append(f"{lark.literal(_FINAL)} {lark.json(demand.schema)}")
        elif not demand.is_required:
            preamble = f"{lark.literal(f'{_CHANNEL}commentary{_MESSAGE}')} {said}"
            options += [f"{preamble} {options[0]}", f"{lark.literal(_FINAL)} {text}?"]
        if not demand.is_thought_open:
            said = f"({lark.literal(self.thought.opener)} {said})?"
        return f"{said} {lark.either(options)}"

    def _call_rule(self, lark: Lark, demand: Demand) -> str:
        channel = lark.literal(f"{_CHANNEL}commentary")
        kind = f'(" " ({lark.literal(_CONSTRAIN)})? "json")? {lark.literal(_MESSAGE)}'
        calls = []
        for function in demand.functions:
            to = f'" " {quote(f"to=functions.{function.name}")}'
            arguments = JSON_ARGUMENTS.rule(lark, function)
            calls.append(f"({channel} {to} | {to} {channel}) {kind} {arguments}")
        return lark.either(calls)


def _one_for_each_call(message: Message) -> list[Message]:
    """The template takes a thought or text before a call, but not both."""
    first, *others = message["tool_calls"]
    if message["content"] and message.get("thinking"):
        thought = f"{message['thinking']}\n{message['content']}"
        message = message | {"content": "", "thinking": thought}
    later = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
    return [message | {"tool_calls": [first]}, *later]


HARMONY = _Harmony(
    name="harmony",
    sign=r"<\|channel\|>",
    thought=ThoughtTags(f"{_CHANNEL}analysis{_MESSAGE}", _ENDS[0]),
    calls=_CALLS,
    call=Series(NAME, f" {_CONSTRAIN}json{_MESSAGE}", JSON_ARGUMENTS),
    between=f"{_START}assistant",
    answer_header=_FINAL,
)
