"""CSV as spreadsheets save and open it."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from tokenmill.errors import StartupError

Quotes: TypeAlias = Literal["csv", "text"]

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\udc00"  # a line that held it would have been refused
_HEADER_SEARCH_ROWS = 20
_LONGEST_CELL = 2**26  # bounds what a quote that is never closed can swallow
_PADDING = " \t\r\n\ufeff\x1a\u00a0\u200b"
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)
_UNDECODED = re.compile("[\ud800-\udfff]")
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(
    r" *(-[$€£¥]?\d{1,3}([ \u00a0\u202f']\d{3})+([.,]\d+)?"
    r"|[-+][$€£¥]?(\d+([.,]\d+)*\.?|[.,]\d+)([eE][-+]?\d+)?)\s?[%$€£¥]? *|-"
)


class Unreadable(StartupError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.cause = cause


class Row(NamedTuple):
    number: int
    """As a spreadsheet counts, in which a cell with line breaks is in one row."""
    cells: list[str]


@dataclass(frozen=True, slots=True)
class CsvFile:
    path: Path
    encoding: str
    advice: str
    """What to do about a file in another encoding."""
    delimiter: str = _NO_DELIMITER
    has_sep_line: bool = False
    has_spaces: bool = False
    """After each delimiter, as people type a table."""
    quotes: Quotes | None = None
    """Whether they enclose cells or are text, as in some files with tabs. Unsaid, they enclose."""

    def rows(self) -> Generator[Row]:
        """Those that are not blank."""
        csv.field_size_limit(_LONGEST_CELL)
        tabs: list[int] = []  # in each line of the row that is being read

        def counting_tabs(lines: Iterable[str]) -> Iterator[str]:
            for line in lines:
                tabs.append(line.count("\t"))
                yield line

        with closing(self._lines()) as lines:
            reader = csv.reader(
                counting_tabs(itertools.islice(lines, self.has_sep_line, None)),
                delimiter=self.delimiter,
                quoting=csv.QUOTE_NONE if self.quotes == "text" else csv.QUOTE_MINIMAL,
                skipinitialspace=self.has_spaces,
                strict=True,
            )
            is_in_doubt, row_tabs = self.delimiter == "\t" and not self.quotes, 0
            for number in itertools.count(1):
                line = reader.line_num + 1 + self.has_sep_line
                tabs.clear()
                try:
                    cells = next(reader)
                except StopIteration:
                    return
                except csv.Error as error:
                    raise Unreadable(self.path, _explain_quotes(line, error)) from None
                if is_in_doubt and row_tabs and len(tabs) > 1 and set(tabs) == {row_tabs}:
                    raise Unreadable(
                        self.path,
                        f"a quote on line {line} makes one row of {len(tabs)} lines that each look "
                        "like a row. Give --quotes text if they are rows, and else --quotes csv",
                    )
                row_tabs = max(row_tabs, len(cells) - 1)
                if any(map(has_text, cells)):
                    yield Row(number, cells)

    def find_header(
        self, score: Callable[[list[str]], int], delimiter: str | None = None, also: str = ""
    ) -> tuple["CsvFile", Row]:
        """This file with its delimiter, and its header.

        `score` counts the wanted names in a row. They settle what sniffing can only guess.
        `also` is a delimiter to try besides the usual ones.
        """
        with closing(self._lines()) as lines:
            declared = _SEP_LINE.fullmatch(next(lines, ""))
        given = delimiter or (declared and declared[1])
        found, faults = [], []
        for each in given or _DELIMITERS + also:
            file = replace(self, delimiter=each, has_sep_line=bool(declared))
            try:
                found += [(file, row) for row in file._possible_headers()]
            except Unreadable as fault:
                faults.append(fault)
        if not found:
            raise faults[0] if faults else Unreadable(self.path, "the file has no rows")

        def rank(pair: tuple[CsvFile, Row]) -> tuple[int, bool, int, int]:
            number, cells = pair[1]
            # A title may be the name of a column too. A spreadsheet pads it with empty cells.
            is_title = len(cells) > 1 and _is_title(pair[1])
            return (points := score(cells)), not is_title, -number if points else 0, len(cells)

        file, header = max(found, key=rank)
        if faults and not score(header.cells) and len(header.cells) == 1:
            raise faults[0]
        if len(header.cells) == 1:  # commas in its only column are text, quoted or not
            return (file if given else replace(file, delimiter=_NO_DELIMITER)), header
        if all(cell.startswith(" ") for cell in header.cells[1:] if cell) and any(header.cells[1:]):
            file = replace(file, has_spaces=True)
            header = next(row for row in file.rows() if row.number == header.number)
        return file, header

    def first_rows(self) -> list[Row]:
        found: list[Row] = []
        with closing(self.rows()) as rows, suppress(Unreadable):
            found.extend(itertools.islice(rows, _HEADER_SEARCH_ROWS))
        return found

    def format_row(self, cells: Iterable[str]) -> str:
        """With this file's delimiter. A formula gets an apostrophe, which makes it text."""
        text = io.StringIO()
        delimiter = "," if self.delimiter == _NO_DELIMITER else self.delimiter
        csv.writer(text, delimiter=delimiter).writerow(map(defuse, cells))
        return text.getvalue()

    def _possible_headers(self) -> Iterator[Row]:
        """The first row and, under titles of one cell, the first row of an even table."""
        with closing(self.rows()) as rows:
            first = next(rows, None)
        if first:
            yield first
            rest = list(itertools.dropwhile(_is_title, self.first_rows()))
            if len(rest) > 1 and len({len(row.cells) for row in rest}) == 1:
                yield rest[0]

    def _lines(self) -> Generator[str]:
        with self.path.open("rb") as start:
            if start.read(4) in _WORKBOOKS:
                raise Unreadable(self.path, "it is a workbook or an archive. Save it as CSV UTF-8")
        number = 0
        # The handler lets a bad byte through as a surrogate, so that its line can be named.
        with self.path.open(encoding=self.encoding, errors="surrogateescape", newline="") as file:
            with suppress(UnicodeError):
                for number, line in enumerate(file):
                    # NUL is valid UTF-8, but in a first line it is half of a wider character.
                    if _UNDECODED.search(line) or (number == 0 and "\0" in line):
                        break
                    yield line.lstrip("\ufeff")
                else:
                    return
            cause = f"line {number + 1} is not {self.encoding} text. {self.advice}"
            raise Unreadable(self.path, cause)


def has_text(cell: str) -> bool:
    return bool(cell.strip(_PADDING))


def column_name(cell: str) -> str:
    """Without the differences that nobody can see, or type."""
    return unicodedata.normalize("NFC", " ".join(cell.strip(_PADDING).split()))


def defuse(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _is_title(row: Row) -> bool:
    return sum(map(has_text, row.cells)) == 1


def _explain_quotes(line: int, error: csv.Error) -> str:
    if "expected after" in str(error):
        fault = "text after a cell's closing quote"
    else:
        fault = "a quote that is never closed"
    return (
        f"the row on line {line} has {fault}. A cell with quotes in it must be in quotes itself, "
        'with its own doubled, as in "a ""b"" c". If no cell is in quotes, give --quotes text'
    )
