"""How `tokenmill batch` reads a table and writes it back. No server takes part."""

import csv
import io
import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.errors import StartupError
from tokenmill_ops.batch.csv_file import defuse
from tokenmill_ops.batch.question import Prompt, load_schema
from tokenmill_ops.batch.stamps import Stamp
from tokenmill_ops.batch.table import TableLayout, TableOptions
from tokenmill_ops.batch.worksheet import Result, Worksheet, worksheet_database


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def load(folder, content, prompt="{text}", models=("small",), **options):
    """The prompts, and the output if every answer is "ok"."""
    source = folder / "in.csv"
    source.write_bytes(content if isinstance(content, bytes) else content.encode())
    server = SimpleNamespace(
        models=lambda: list(models), default_model=lambda: None if models[1:] else models[0]
    )
    layout = TableLayout(source, folder / "out.csv", TableOptions(prompt, **options), server, print)
    answer = Result("", Stamp("0" * 20, "1"), b'{"columns": {"answer": "ok"}}')
    with worksheet_database() as database:
        layout.read_input(sheet := Worksheet(database, layout.endpoint, has_own_ids=False))
        prompts = [json.loads(body)["messages"][-1]["content"] for _, body in sheet.missing()]
        rows = [layout.render(cells, answer).text for cells, _ in sheet.merged()]
    return prompts, re.sub(rf"{answer.stamp}-a\w{{8}}", "STAMP", "".join([layout.heading(), *rows]))


@pytest.mark.parametrize(
    "content",
    [
        'id,text\n1,"é, b"\n2,c;d\n',
        '\ufeff"text","id"\r\n"é, b","1"\r\n"c;d","2"',
        'id,text\r1,"é, b"\r2,c;d\r',
        'id,text\r\r\n1,"é, b"\r\r\n2,c;d\r\r\n\x1a',
        'id;text\n1,5;é, b\n2,5;"c;d"\n',
        'price, net, EUR;text\n1;é, b\n2;"c;d"\n',
        "id\ttext\n1\té, b\n2\tc;d\n",
        "\ufeffsep=:\r\nid:text\r\n1:é, b\r\n2:c;d\r\n",
        '\n,,,\nid,text,,\n1,"é, b",,\n,,,\n\n2,c;d,,,,\n',
        'id,text,note\n1,"é, b"\n2,c;d,x\n',
        ',a,a, text\u00a0\n0,1,2,"é, b"\n1,1,2,c;d\n',
        'id, text\n1, "é, b"\n2, c;d\n',
        'Reviews,\n,\nid,text\n1,"é, b"\n2,c;d\n',
        'text,,\n,,\nid,text,stars\n1,"é, b",5\n2,c;d,1\n',
        'ID,TEXT\n1,"é, b"\n2,c;d\nTotal,\n',
        'Text,text\n1,"é, b"\n2,c;d\n',
        "text\né, b\nc;d\n",
        'text\n"é, b"\n"c;d"\n',
    ],
)
def test_every_way_of_saving_gives_the_same_prompts(folder, content):
    assert load(folder, content)[0] == ["é, b", "c;d"]


@settings(max_examples=60)
@given(
    rows=st.lists(st.lists(st.text('aé ,;\t"\n{}|\\\0'), min_size=3, max_size=3), min_size=1),
    width=st.integers(1, 3),
    delimiter=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\r\n", "\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_cells_reach_the_prompt_and_the_output_whole(
    folder, rows, width, delimiter, ending, quoting
):
    rows = [[f"{first}x", *rest][:width] for first, *rest in rows]
    writer = csv.writer(
        text := io.StringIO(), delimiter=delimiter, lineterminator=ending, quoting=quoting
    )
    writer.writerows([["a.b c", "d,e", "f;g"][:width], *rows])
    prompts, output = load(folder, text.getvalue(), "{a.b c}")
    assert prompts == [row[0] for row in rows]
    _, *written = csv.reader(io.StringIO(output), delimiter=delimiter if width > 1 else ",")
    assert [row[:-3] for row in written] == [list(map(defuse, row)) for row in rows]


def test_a_lone_column_is_not_split_at_a_row_that_looks_like_its_header(folder):
    assert load(folder, "text\nnice,text\nbad,one\n")[0] == ["nice,text", "bad,one"]


def test_a_cell_may_be_long_and_have_line_breaks(folder):
    assert load(folder, f'id,text\r\n1,"a\r\n{"b" * 200_000}"\r\n')[0] == ["a\n" + "b" * 200_000]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused_until_it_is_named(folder, encoding):
    content = "id\ttext\n1\té\n".encode(encoding)
    with pytest.raises(
        StartupError, match=rf"line \d is not utf-8 text.*--encoding {encoding[:6]}"
    ):
        load(folder, content)
    assert load(folder, content, encoding=encoding)[0] == ["é"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no rows"),
        ("id,text\n", "no rows with text in the prompt's columns"),
        ("id;Txt\n1;a\n", "no column 'text'. Its header has 'id', 'Txt'. Did you mean {Txt}"),
        ("text,text\na,b\n", "2 columns called 'text'"),
        ("id,text\n1,a\n2,b,c\n", "row 3 has 3 cells, and the header has 2"),
        ('id,text\n1,"a\n2,b\n', "line 2 has a quote that is never closed"),
        ('id,text\n1,"a" b\n', "line 2 has text after a cell's closing quote"),
        ("Made,today\nid,text\n1,a\n", "If row 2 is the header, delete the rows above it"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_table_is_refused_with_its_cause(folder, content, cause):
    with pytest.raises(StartupError, match=cause):
        load(folder, content)


@pytest.mark.parametrize("cells", [['"so good', "ok", 'size 5"'], ['"Great" he said'], ['"a', "b"]])
def test_a_file_with_tabs_whose_quotes_are_text_is_refused_until_that_is_said(folder, cells):
    content = "".join(f"{number}\t{cell}\n" for number, cell in enumerate(["text", *cells]))
    with pytest.raises(StartupError, match=r"line 2 .*--quotes text"):
        load(folder, content)
    assert load(folder, content, quotes="text")[0] == cells


def test_several_models_need_a_choice(folder):
    with pytest.raises(StartupError, match=r"has 2 models. Give --model one of: a, b"):
        load(folder, "text\nx\n", models="ab")
    assert load(folder, "text\nx\n", models="ab", model="b=acme/b@main")[0] == ["x"]


@pytest.mark.parametrize(
    ("content", "output"),
    [
        (
            "sep=;\n=h;text;;\n@a;-1,5;;\n",
            "sep=;\n'=h;text;answer;batch_error;batch_request\n'@a;-1,5;ok;;STAMP\n",
        ),
        (
            "text,Answer,\na,b,c\nd\n",
            "text,Answer,,answer_2,batch_error_2,batch_request_2\na,b,c,ok,,STAMP\nd,,,ok,,STAMP\n",
        ),
    ],
)
def test_the_output_has_the_inputs_dialect_and_names_of_its_own(folder, content, output):
    assert load(folder, content)[1] == output.replace("\n", "\r\n")


def test_formulas_become_text_and_numbers_stay_numbers():
    formulas = ["=A1", "+A1", "-A1", "@SUM(1)", " =1", "\t1", "\r1", "-1+2", "- item", "+1 555 01"]
    others = ["-1", "-1.5e-3", "-1,5", "-1,234.50", "-1 234,5", "-5%", "-$5", "+3", "a=b", "-", ""]
    assert [defuse(cell) for cell in formulas] == [f"'{cell}" for cell in formulas]
    assert [defuse(cell) for cell in others] == others
    assert defuse("'=A1") == "'=A1"


@pytest.mark.parametrize(
    ("prompt", "filled"),
    [
        ("{text} { text }", "{a}\\1 {a}\\1"),
        ("{{text}} {{{text}}}", "{text} {{a}\\1}"),
        ('As {"b": {"c": 1}} or {}: {text}', 'As {"b": {"c": 1}} or {}: {a}\\1'),
        ('{"b": "{text}"}', '{"b": "{a}\\1"}'),
    ],
)
def test_braces_in_a_prompt_and_in_its_cells(prompt, filled):
    assert Prompt(prompt).fill({"text": "{a}\\1"}) == filled


def test_a_prompt_must_name_a_column():
    with pytest.raises(StartupError, match="names no column"):
        Prompt("Mood of: {{text}}")


OBJECT = {"type": "object", "properties": {"b": {}, "a": {}}}


@pytest.mark.parametrize(
    ("schema", "fields"),
    [
        (OBJECT, ["b", "a"]),
        ({"type": "json_schema", "json_schema": {"name": "x", "schema": OBJECT}}, ["b", "a"]),
        ({"$ref": "#/$defs/x", "$defs": {"x": OBJECT}}, ["b", "a"]),
        ({"enum": ["yes", "no"]}, []),
    ],
)
def test_a_schemas_fields_are_found(folder, schema, fields):
    (path := folder / "schema.json").write_text(json.dumps(schema), "utf-8-sig")
    assert load_schema(path)[1] == fields


@pytest.mark.parametrize(("text", "cause"), [("{", "not JSON"), ('{"a": 1}', "not a JSON schema")])
def test_what_is_no_schema_is_refused(folder, text, cause):
    (path := folder / "schema.json").write_text(text)
    with pytest.raises(StartupError, match=cause):
        load_schema(path)
