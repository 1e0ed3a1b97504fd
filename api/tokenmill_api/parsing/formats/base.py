"""A format: one description, from which come its parser, its grammar and its writer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from tokenmill_api.limits import MAX_HELD_CALLS
from tokenmill_api.parsing.calls import CallReader
from tokenmill_api.parsing.collector import CallCollector
from tokenmill_api.parsing.markup.lark import ANYTHING, Lark
from tokenmill_api.parsing.markup.parts import Call, Part, Signature
from tokenmill_api.parsing.reader import Reader, ThoughtThenAnswer
from tokenmill_api.parsing.reasoning import ReasoningReader
from tokenmill_api.parsing.scanner import Reading, Scanner
from tokenmill_api.parsing.syntax import THINK, CallFormat, Syntax, ThoughtTags
from tokenmill_api.parsing.thought_calls import ThoughtCalls

Message: TypeAlias = dict[str, Any]
"""As templates read it: a `role`, a string as `content`, and perhaps `tool_calls` and the like."""

_BREAKS = r"/\n{1,2}/?"


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    """What a grammar holds a reply to."""

    functions: Sequence[Signature] = ()
    is_required: bool = False
    is_parallel: bool = True
    schema: dict[str, Any] | None = None
    """A reply that makes no call is JSON that follows this."""
    thought: ThoughtTags | None = None
    """Set if the model may think first."""
    is_thought_open: bool = False


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    """Jobs store it, so it never changes."""
    sign: str
    """A regular expression that the source of this format's chat templates matches."""
    thought: ThoughtTags = THINK
    calls: CallFormat
    call: Part
    """What stands between the opener and the closer."""
    is_section: bool = False
    """One opener and one closer enclose all the calls of a reply."""
    opening: str = ""
    """Before a section's first call."""
    between: str = ""
    """Between two calls."""
    has_leading_break: bool = False
    """A line break or two may come before a thought, and before the first call."""
    has_lone_closer: bool = False
    """The model skips its thought by writing only the tag that closes one."""
    answer_header: str = ""
    """What every answer begins with, and so what a prompt ends with to rule a thought out."""

    def reader(self, syntax: Syntax) -> Reader:
        thought = None if syntax.reasoning == "off" else self._thought_reader(syntax)
        if not syntax.calls:
            return ThoughtThenAnswer(thought, None)
        new_reader = partial(CallReader, syntax.calls, self._read_body)
        in_thought = None
        if syntax.is_lenient and not syntax.calls.is_held:
            in_thought = ThoughtCalls(syntax.calls.format.openers, new_reader)
        return ThoughtThenAnswer(thought, new_reader(), in_thought)

    def markers(self, *, with_calls: bool) -> tuple[str, ...]:
        """The text that its reader looks for, apart from the tags of a thought."""
        return (*self.calls.openers, *self.call.markers(), self.calls.closer) * with_calls

    def write(self, calls: Sequence[Call]) -> str:
        opener, closer = self.calls.opener, self.calls.closer
        bodies = map(self.call.write, calls)
        if self.is_section:
            return f"{opener}{self.opening}{self.between.join(bodies)}{closer}"
        return self.between.join(f"{opener}{body}{closer}" for body in bodies)

    def history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Earlier turns as the model was trained to see them."""
        return messages

    def open_turn(self, prompt: str) -> str:
        """Mends a prompt that its template should have ended with the start of the model's turn."""
        return prompt

    def grammar(self, lark: Lark, demand: Demand) -> str:
        """The body of the grammar's start rule."""
        options = self._call_options(lark, demand) if demand.functions else []
        if demand.schema is not None and not demand.is_required:
            options.append(lark.json(demand.schema))
        answer = lark.either(options)
        if not (tags := demand.thought):
            return answer
        text = lark.text_without(tags.closer)
        thought = lark.between("", text, tags.closer, may_be_empty=True)
        # Free text takes line breaks itself.
        breaks = _BREAKS if demand.is_required or demand.schema is not None else ""
        if demand.is_thought_open:
            return f"{thought} {breaks} {answer}"
        thought = f"{_BREAKS * self.has_leading_break} {lark.literal(tags.opener)} {thought}"
        thought += f" | {lark.literal(tags.closer)}" * self.has_lone_closer
        return f"(({thought}) {breaks})? {answer}"

    def _thought_reader(self, syntax: Syntax) -> ReasoningReader:
        is_open = syntax.reasoning == "open"
        return ReasoningReader(is_open=is_open, tags=syntax.thought, is_lenient=syntax.is_lenient)

    def _read_body(self, scanner: Scanner, calls: CallCollector) -> Reading[None]:
        if opening := self.opening.strip():
            yield from scanner.expect(opening)
        yield from self.call.read(scanner, calls)
        between = self.between.strip()
        while self.is_section and (yield from scanner.sees(between or self.call.markers()[0])):
            calls.expect_another()
            if between:
                yield from scanner.expect(between)
            yield from self.call.read(scanner, calls)

    def _call_options(self, lark: Lark, demand: Demand) -> list[str]:
        form = self.calls
        call = lark.either(lark.rule(self.call.rule(lark, each)) for each in demand.functions)
        opener, closer = lark.literal(form.opener), lark.literal(form.closer)
        between = lark.marker(self.between)
        times = f"{{0,{MAX_HELD_CALLS - 1}}}"
        lead = f"({opener})?" if form.is_opener_optional else opener
        if self.is_section:
            others = f"({between} {call}){times}" * demand.is_parallel
            body, more = lark.rule(f"{lark.marker(self.opening)} {call} {others} {closer}"), ""
        else:
            body = lark.rule(f"{call} {closer}")
            more = f"({between} {lead} {body}){times}" * demand.is_parallel
        if demand.is_required or demand.schema is not None:
            first = lead if demand.is_required else opener  # without one, it is the user's JSON
            return [f"{_BREAKS * self.has_leading_break} {first} {body} {more}"]
        # Free text may hold anything but what the parser would take for the start of a call.
        text = lark.text_without(*form.openers)
        if form.is_opener_optional:
            text = lark.terminal(rf'{text} & ~/\s*\{{\s*"name"{ANYTHING}/')
        said = lark.between("", text, form.opener, may_be_empty=True)
        if form.is_opener_optional:
            return [f"{text}?", f"({said})? {body} {more}"]
        if demand.is_parallel and not self.is_section:
            return [f"({said} {body}){{0,{MAX_HELD_CALLS}}} {text}?"]
        return [f"{text}?", f"{said} {body}"]
