"""Writes llguidance's dialect of Lark for one tokenizer."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tokenmill import grammar
from tokenmill.tokenizer import Tokenizer
from tokenmill_api.limits import MAX_BODY_BYTES

ANYTHING = "(?s:.*)"


class Lark:
    """Collects the rules of one grammar. Methods return fragments to use in further rules."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._literals: dict[str, list[str | int]] = {}
        self._size = 0

    def finish(self, start: str) -> str:
        """The grammar in the form that a job stores."""
        return grammar.lark_grammar("\n".join([f"start: {start}", *self._lines]))

    def rule(self, body: str) -> str:
        return self._name("rule", body)

    def terminal(self, body: str) -> str:
        return self._name("TERMINAL", body)

    def define(self, name: str, body: str) -> str:
        """For a rule that refers to itself. A repeat changes nothing."""
        if (name, body) not in self._names:
            self._names[name, body] = name
            self._lines.append(f"{name}: {body}")
        return name

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(grammar.embedded_json(schema))

    def literal(self, text: str) -> str:
        return _spell(self._split(text))

    def marker(self, text: str) -> str:
        """Whitespace at either end may be left out, since a format's models differ in it."""
        core = text.strip()
        gap = self.terminal(r"/ |\n\n?/") + "?"
        before, after = text[:1].isspace(), bool(core) and text[-1].isspace()
        return " ".join([gap] * before + [self.literal(core)] * bool(core) + [gap] * after)

    def text_without(self, *markers: str) -> str:
        """A terminal of one character or more."""
        spelled = "|".join(map(escape, markers))
        return self.terminal(f"/(?s:.+)/ & ~/{ANYTHING}({spelled}){ANYTHING}/")

    def between(self, before: str, text: str, closer: str, *, may_be_empty: bool) -> str:
        """A terminal's text after a plain string, and then a closer.

        The lexer is greedy and never goes back, so the text shares a terminal with the plain start
        of the closer. Otherwise it would take that start for more text.
        """
        head, *tail = self._split(closer)
        if isinstance(head, int):
            head, tail = "", [head, *tail]
        if not (before or head):
            return f"{text}{'?' * may_be_empty} {_spell(tail)}"
        inside = text + "?" * may_be_empty
        whole = self.terminal(f"{_spell([before])} {inside} {_spell([head])}".strip())
        return f"{whole} {_spell(tail)}".strip()

    def _split(self, text: str) -> list[str | int]:
        """Plain text, and the ids of the tokens that llguidance lets no text stand for."""
        if text not in self._literals:
            tokens = self._tokenizer.added_tokens_in(text)
            named = {
                spelling: token_id
                for spelling, token_id in tokens.items()
                if token_id in self._tokenizer.special_ids or spelling[0] + spelling[-1] == "<>"
            }
            pattern = "|".join(map(re.escape, sorted(named, key=len, reverse=True)))
            parts = re.split(f"({pattern})", text) if named else [text]
            self._literals[text] = [named.get(part, part) for part in parts if part]
        return self._literals[text]

    def _name(self, kind: str, body: str) -> str:
        # Each argument's rule may repeat its schema's definitions, so a small request can grow.
        self._size += len(body)
        if self._size > 2 * MAX_BODY_BYTES:
            raise grammar.GrammarError(f"too large: more than {2 * MAX_BODY_BYTES} bytes")
        if (kind, body) not in self._names:
            self._names[kind, body] = f"{kind}_{len(self._lines)}"
            self._lines.append(f"{self._names[kind, body]}: {body}")
        return self._names[kind, body]


def quote(text: str) -> str:
    """A string in a rule or a terminal."""
    return json.dumps(text, ensure_ascii=False)


def escape(text: str) -> str:
    """A string in a regular expression."""
    return re.sub(r"[\\.+*?()|\[\]{}^$/]", r"\\\g<0>", text).replace("\n", r"\n")


def _spell(parts: Sequence[str | int]) -> str:
    spelled = (
        f"<[{part}]>" if isinstance(part, int) else quote(part) for part in parts if part != ""
    )
    return " ".join(spelled)
