import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from tokenmill.grammar import (
    MAX_PARTS,
    GrammarChecker,
    GrammarError,
    choice_grammar,
    embedded_json,
    json_grammar,
    lark_grammar,
    regex_grammar,
)


@pytest.fixture(scope="module")
def checker(card):
    return GrammarChecker(card)


@pytest.fixture(scope="module")
def accepts(card, checker):
    def accepts(grammar, text):
        matcher = checker.compile(grammar)
        token_ids = card.tokenizer.encode(text, add_special_tokens=False)
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    return accepts


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "strng"}, "^Invalid type: strng$"),
        ({"$ref": "#/$defs/absent"}, "'/\\$defs/absent' does not exist"),
        ({"$ref": "#"}, "no text can complete"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"properties": {"a": {"not": {}, "x-guidance": {"lenient": True}}}}, "not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "Use anyOf"),
        ({"type": "string", "format": "colour"}, "Unknown format: colour"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"minimum": float("nan")}, "not valid JSON"),
        ({"const": "\ud800"}, "hex escape"),
    ],
)
def test_a_bad_or_unsupported_schema_is_refused_with_its_cause(checker, schema, cause):
    with pytest.raises(GrammarError, match=cause):
        checker.check(json_grammar(schema))


@pytest.mark.parametrize(
    ("convert", "source", "cause"),
    [
        (regex_grammar, "(", "unclosed group"),
        (regex_grammar, "(?=a)", "look-around"),
        (regex_grammar, "a\\", "lone backslash"),
        (regex_grammar, "\ud800", "not valid Unicode"),
        (choice_grammar, [], "at least one"),
        (lark_grammar, "start: absent", 'unknown name: "absent"$'),
        (lark_grammar, "start: <absent>", 'unknown special token: "<absent>"$'),
        (lark_grammar, "", "no start rule"),
        (lark_grammar, "root ::= absent", "invalid GBNF"),
    ],
)
def test_other_bad_grammars_are_refused_with_their_cause(checker, convert, source, cause):
    with pytest.raises(GrammarError, match=cause):
        checker.check(convert(source))


def test_the_longest_chain_of_references_compiles_and_a_longer_one_is_refused(checker, accepts):
    def chain(length):
        links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
        return json_grammar({"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"const": 1}}})

    assert accepts(chain(MAX_PARTS - 20), "1")
    with pytest.raises(GrammarError, match="too large"):
        checker.check(chain(MAX_PARTS))


def test_a_pattern_and_a_length_both_hold(accepts):
    grammar = json_grammar({"type": "string", "pattern": "^a+$", "maxLength": 3})
    assert [accepts(grammar, text) for text in ('"aaa"', '"aaaa"', '"b"')] == [True, False, False]


def test_nested_definitions_work_alone_and_embedded(accepts):
    class Leaf(BaseModel):
        size: int

    class Tree(BaseModel):
        leaves: list[Leaf]
        branch: "Tree | None"

    schema = Tree.model_json_schema()
    text = json.dumps({"leaves": [{"size": 1}], "branch": {"leaves": [], "branch": None}}, indent=4)
    assert accepts(json_grammar(schema), text)
    assert not accepts(json_grammar(schema), text.replace("1", '"1"'))
    assert accepts(lark_grammar(f'start: "[" call "]"\ncall: {embedded_json(schema)}'), f"[{text}]")


@pytest.mark.parametrize(
    "grammar",
    [
        json_grammar(None),
        json_grammar({"type": "object", "x-guidance": {"whitespace_pattern": r"\s+"}}),
        lark_grammar(f"start: body\nbody: {embedded_json(None)}"),
    ],
)
def test_whitespace_is_bounded_in_any_object(accepts, grammar):
    assert accepts(grammar, '{\n  "a": [1, null]\n}')
    for text in ("{\n\n}", "{  }", "{\n" + " " * 25 + "}", " {}", "{}\n", "[]"):
        assert not accepts(grammar, text), text


def test_patterns_match_the_whole_text(accepts):
    grammar = regex_grammar(r"\d+/\d+\\")
    assert accepts(grammar, "12/3\\")
    assert not accepts(grammar, "12/3\\x")
    assert not accepts(grammar, "\N{ARABIC-INDIC DIGIT ONE}/3\\")
    assert accepts(regex_grammar(""), "")


def test_gbnf_is_converted(accepts):
    grammar = lark_grammar('# a list\nroot ::= item ("," item)*\nitem ::= [a-c]+')
    assert accepts(grammar, "ab,c")
    assert not accepts(grammar, "ab,")


_TEXT = st.text('ab"\\/|\n %😀雪', max_size=4)


@settings(max_examples=50)
@given(st.lists(_TEXT, min_size=1, max_size=4), _TEXT)
def test_options_are_literal_text(accepts, options, other):
    grammar = choice_grammar(options)
    assert all(accepts(grammar, option) for option in options)
    assert accepts(grammar, other) == (other in options)


def test_threads_share_a_checker(checker):
    def cause(kind):
        try:
            checker.check(json_grammar({"type": kind}))
        except GrammarError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(cause, ["string", "x"] * 8)) == [None, "Invalid type: x"] * 8
