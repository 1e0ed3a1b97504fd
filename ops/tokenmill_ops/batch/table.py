"""A table, whose rows fill in a prompt and come out with their answers in new columns."""

import codecs
import difflib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.errors import StartupError
from tokenmill_api.batches.lines import Line
from tokenmill_api.limits import MAX_BODY_BYTES
from tokenmill_ops.batch.client import Client
from tokenmill_ops.batch.csv_file import (
    CsvFile,
    Quotes,
    Row,
    Unreadable,
    column_name,
    defuse,
    has_text,
)
from tokenmill_ops.batch.jsonl import in_the_way
from tokenmill_ops.batch.layout import NOT_RUN, Rendered, Say, Stamper
from tokenmill_ops.batch.question import Prompt, load_schema
from tokenmill_ops.batch.stamps import BROKEN, EMPTY, FAILED, STAMP_FIELD, Stamp, dig
from tokenmill_ops.batch.worksheet import Result, Worksheet, mark_of

_ANSWER, _ERROR = "answer", "batch_error"
_STAMP_COLUMN = re.compile(rf"{STAMP_FIELD}(?:_([1-9][0-9]{{0,5}}))?")
# After a stamp: whether the row was written with an answer or with none, and the row's mark.
_ROW_PART = re.compile(r"-([an])([0-9a-f]{8})\s*$")
_TRUNCATED = "Truncated at the token limit."
_NOT_TABLES = (".jsonl", ".ndjson", ".json", ".xlsx", ".xls", ".ods")
_ADVICE = (
    "Save it as CSV UTF-8, or name its encoding: --encoding cp1252 for Excel's plain CSV in "
    "Western Europe and the Americas, --encoding utf-16 for its Unicode Text"
)
_LONGEST_BODY = MAX_BODY_BYTES - 256  # leaves room for the rest of the line


@dataclass(frozen=True, slots=True)
class TableOptions:
    prompt: str
    schema: Path | None = None
    model: str | None = None
    system: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    """Of every request."""
    encoding: str = "utf-8"
    delimiter: str | None = None
    quotes: Quotes | None = None
    has_decimal_comma: bool = False


class TableLayout:
    endpoint, has_own_ids = "/v1/chat/completions", False

    def __init__(
        self, source: Path, target: Path, options: TableOptions, client: Client, say: Say
    ) -> None:
        for path in (source, target):
            if path.suffix.lower() in _NOT_TABLES:
                raise StartupError(f"--prompt reads and writes CSV, and {path} is not named as one")
        self._target, self._options, self._client, self._say = target, options, client, say
        self._prompt = Prompt(options.prompt)
        self._schema, self._fields = load_schema(options.schema)
        self._answers = self._fields or [_ANSWER]
        if any(name == _ERROR or _STAMP_COLUMN.fullmatch(name) for name in self._answers):
            raise StartupError(f"--schema: no field may be called {_ERROR} or {STAMP_FIELD}")
        file = CsvFile(source, options.encoding, _ADVICE, quotes=options.quotes)
        self._file, self._header = file.find_header(self._count_wanted, options.delimiter)
        self._names = [column_name(cell) for cell in self._header.cells]
        self._places = {name: self._find_column(name) for name in self._prompt.columns}
        self._width = _extent(self._header.cells)
        self._suffix = self._choose_suffix()
        # An answer may hold any character. Without the BOM, Excel would not read it as UTF-8.
        is_wide = codecs.lookup(options.encoding).name.startswith("utf-16")
        self.output_encoding = "utf-16" if is_wide else "utf-8-sig"
        self.drops_edits = False

    def read_input(self, sheet: Worksheet) -> None:
        shared, path = self._shared_body(), self._file.path
        system = [{"role": "system", "content": self._options.system}] * bool(self._options.system)
        for number, cells in self._file.rows():
            if number < self._header.number:
                self._say(f"{path}: row {number} is above the header, and is left out.")
            if number <= self._header.number:
                continue
            if _extent(cells) > len(self._names):
                raise StartupError(
                    f"{path}: row {number} has {_extent(cells)} cells, and the header has "
                    f"{len(self._names)}. A cell with {self._file.delimiter!r} in it needs quotes"
                )
            self._width = max(self._width, _extent(cells))
            cells = _padded(cells, len(self._names))
            wanted = {name: cells[place] for name, place in self._places.items()}
            messages = [*system, {"role": "user", "content": self._prompt.fill(wanted)}]
            text = json.dumps(shared | {"messages": messages}, ensure_ascii=False)
            if len(body := text.encode(errors="backslashreplace")) > _LONGEST_BODY:
                raise StartupError(f"{path}: row {number} is over {MAX_BODY_BYTES // 2**20} MiB")
            line = Line(number, f"row {number}", None, b"" if self._is_empty(cells) else body)
            sheet.add_row(line, msgspec.json.encode(cells))
        if not sheet.count()[1]:
            raise StartupError(f"{path} has no rows with text in the prompt's columns")
        if self._suffix:
            self._say(f"The new columns end in {self._suffix}, since {path} has such a name.")

    def read_output(self, sheet: Worksheet, stamp_old: Stamper) -> Iterator[Result]:
        advice = (
            f"It was saved in another encoding than {self.output_encoding.removesuffix('-sig')}"
        )
        try:
            file = CsvFile(self._target, self.output_encoding, advice, quotes="csv")
            file, header = file.find_header(_last_round, also=self._file.delimiter)
            yield from self._read_answers(file, header, sheet)
        except Unreadable as error:
            raise in_the_way(self._target, error.cause) from None

    def heading(self) -> str:
        added = [name + self._suffix for name in (*self._answers, _ERROR, STAMP_FIELD)]
        sep_line = f"sep={self._file.delimiter}\r\n" * self._file.has_sep_line
        return sep_line + self._file.format_row([*self._header.cells[: self._width], *added])

    def render(self, cells: bytes, result: Result) -> Rendered:
        own = msgspec.json.decode(cells)[: self._width]
        stamp = result.stamp or Stamp("0" * 20, EMPTY if self._is_empty(own) else FAILED)
        try:
            answers = self._answers_in(json.loads(result.line), stamp)
            note = _TRUNCATED if stamp.is_truncated else ""
        except _NoAnswer as fault:
            answers, note = [""] * len(self._answers), str(fault)
            stamp = stamp._replace(ending=FAILED) if stamp.is_good else stamp
        row_part = f"-{'a' if any(map(has_text, answers)) else 'n'}{mark_of(cells)}"
        text = self._file.format_row([*own, *answers, note, f"{stamp}{row_part}"])
        return Rendered(text, stamp, note if stamp.ending == FAILED else "")

    def name_row(self, custom_id: str) -> str:
        return custom_id

    def _answers_in(self, result: dict[str, Any], stamp: Stamp) -> list[str]:
        if "columns" in result:
            return [result["columns"].get(_as_read(name), "") for name in self._answers]
        if stamp.ending == EMPTY:
            raise _NoAnswer("Not run: the prompt's columns are empty.")
        if stamp.ending == FAILED:
            raise _NoAnswer(dig(result, "error", "message") or NOT_RUN)
        text = result["response"]["body"]["choices"][0]["message"]["content"] or ""
        if stamp.ending == BROKEN:
            raise _NoAnswer(f"{_TRUNCATED} It began: {text[:200]}")
        if self._schema is None:
            return [text]
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            raise _NoAnswer(f"The answer is not JSON: {text[:200]}") from None
        return [self._as_cell(each) for each in [dig(value, n) for n in self._fields] or [value]]

    def _as_cell(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return (value or "").encode(errors="replace").decode()  # JSON can spell a surrogate
        text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
        has_comma = self._options.has_decimal_comma and isinstance(value, float)
        return text.replace(".", ",") if has_comma else text

    def _read_answers(self, file: CsvFile, header: Row, sheet: Worksheet) -> Iterator[Result]:
        """From the output, which a spreadsheet may have sorted, added to and saved."""
        if not (round_number := _last_round(header.cells)):
            raise Unreadable(file.path, f"it has no column {STAMP_FIELD}, as an output has")
        suffix, names = _suffix_of(round_number), [_as_read(cell) for cell in header.cells]
        answers = [_as_read(name + suffix) for name in self._answers]
        lost = [name for name in answers if name not in names]
        known = {*answers, _ERROR + suffix, STAMP_FIELD + suffix}
        known |= {*map(_as_read, self._header.cells[: self._width])}
        others = [place for place, name in enumerate(names) if name not in known]
        self.drops_edits = False
        for number, cells in file.rows():
            if number == header.number:
                continue
            row = dict(zip(names, _padded(cells, len(names)), strict=True))
            # All of them, since the row may answer another schema.
            columns = row | {n.removesuffix(suffix): row[n] for n in row if n.endswith(suffix)}
            stamp_cell, *row_part = _ROW_PART.split(columns.pop(STAMP_FIELD))
            stamp, (had, mark) = Stamp.parse(stamp_cell), row_part[:2] or ("", "")
            extra = [cells[place] for place in others if place < len(cells)] + cells[len(names) :]
            self.drops_edits |= not stamp or any(map(has_text, extra))
            is_filled_in = any(has_text(row.get(name, "")) for name in answers)
            if stamp and not stamp.is_good:
                stamp = stamp._replace(ending="0") if is_filled_in else None
            if stamp and lost and sheet.asks(stamp.digest):
                raise Unreadable(file.path, f"it has lost its column {lost[0]!r}")
            is_cleared = stamp and had == "a" and not is_filled_in and sheet.asks(stamp.digest)
            if stamp and not is_cleared:
                line = {"custom_id": f"row {number}", "columns": columns, STAMP_FIELD: str(stamp)}
                yield Result(f"row {number}", stamp, msgspec.json.encode(line), mark)

    def _shared_body(self) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self._choose_model()}
        if self._schema is not None:
            shape = {"name": _ANSWER, "schema": self._schema}
            body["response_format"] = {"type": "json_schema", "json_schema": shape}
        return body | self._options.parameters

    def _choose_model(self) -> str:
        served, asked = self._client.models(), self._options.model
        if asked is None and (default := self._client.default_model()):
            return default
        # The variable may be set for the server too, as NAME=SOURCE or SOURCE@REVISION.
        for name in (asked, re.split("[=@]", asked)[0]) if asked else ():
            if name in served:
                return name
        cause = f"has no model {asked!r}" if asked else f"has {len(served)} models"
        raise StartupError(f"the server {cause}. Give --model one of: {', '.join(served)}")

    def _is_empty(self, cells: list[str]) -> bool:
        """As a row of totals or of units is. Any answer to it would be made up."""
        return not any(has_text(cells[place]) for place in self._places.values())

    def _count_wanted(self, cells: list[str]) -> int:
        names = {column_name(cell).lower() for cell in cells}
        return sum(name.lower() in names for name in self._prompt.columns)

    def _find_column(self, name: str) -> int:
        path, names = self._file.path, list(enumerate(self._names))
        places = [place for place, each in names if each == name]
        places = places or [place for place, each in names if each.lower() == name.lower()]
        if len(places) == 1:
            return places[0]
        if places:
            raise StartupError(f"{path} has {len(places)} columns called {name!r}: rename some")
        by_case = {each.lower(): each for each in self._names}
        hint = "For a brace that is text, write {{ or }}"
        if close := difflib.get_close_matches(name.lower(), by_case, 1):
            hint = f"Did you mean {{{by_case[close[0]]}}}?"
        for row in reversed(self._file.first_rows()):
            if self._count_wanted(row.cells) == len(self._prompt.columns):
                hint = f"If row {row.number} is the header, delete the rows above it"
        listed = ", ".join(repr(each[:40]) for each in self._names[:50] if each)
        raise StartupError(f"{path} has no column {name!r}. Its header has {listed}. {hint}")

    def _choose_suffix(self) -> str:
        """One for all the new columns, so that the stamp's column tells a later run the others."""
        taken = {_as_read(name).lower() for name in self._names}
        added = (*self._answers, _ERROR, STAMP_FIELD)
        suffixes = map(_suffix_of, itertools.count(_last_round(self._names) + 1))
        return next(s for s in suffixes if not taken & {_as_read(n + s).lower() for n in added})


class _NoAnswer(Exception):
    pass


def _last_round(cells: list[str]) -> int:
    """An output may be the input of another run, whose stamps are in `batch_request_2`."""
    matches = (_STAMP_COLUMN.fullmatch(column_name(cell)) for cell in cells)
    return max((int(match[1] or 1) for match in matches if match), default=0)


def _suffix_of(round_number: int) -> str:
    return f"_{round_number}" if round_number > 1 else ""


def _as_read(name: str) -> str:
    return column_name(defuse(name))


def _extent(cells: list[str]) -> int:
    return max((place for place, cell in enumerate(cells, 1) if has_text(cell)), default=0)


def _padded(cells: list[str], width: int) -> list[str]:
    return (cells + [""] * width)[:width]
