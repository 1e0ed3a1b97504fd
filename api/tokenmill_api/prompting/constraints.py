"""The grammars that hold a reply to the user's format, to valid tool calls, or to either."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tokenmill import grammar
from tokenmill.errors import RequestError
from tokenmill.tokenizer import Tokenizer
from tokenmill_api.parsing.formats.base import Demand, Format
from tokenmill_api.parsing.markup.lark import Lark
from tokenmill_api.parsing.markup.schemas import ANY_OBJECT


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """What the user asks the reply's text to follow."""

    param: str
    grammar: str
    schema: dict[str, Any] | None = None
    """Set when the format is JSON, which cannot be mistaken for a thought or a call."""


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Turns a fault in a grammar into the refusal of the parameter that it came from."""
    try:
        yield
    except grammar.GrammarError as error:
        raise RequestError(f"'{param}' cannot be enforced: {error}", param=param) from None


def json_format(param: str, schema: dict[str, Any] | None) -> OutputFormat:
    """None asks for any object."""
    with blaming(param):
        return OutputFormat(
            param, grammar.json_grammar(schema), ANY_OBJECT if schema is None else schema
        )


def reply_grammar(form: Format, demand: Demand, tokenizer: Tokenizer) -> str:
    lark = Lark(tokenizer)
    return lark.finish(form.grammar(lark, demand))
