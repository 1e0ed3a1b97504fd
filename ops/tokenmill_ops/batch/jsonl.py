"""A file of requests, whose output is the Batch API's lines with a stamp added to each."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.errors import StartupError
from tokenmill_api.batches.lines import Fault, endpoint_of, read_lines
from tokenmill_api.batches.validation import survey_file
from tokenmill_ops.batch.layout import NOT_RUN, Faulty, Rendered, Stamper
from tokenmill_ops.batch.stamps import FAILED, STAMP_FIELD, Stamp, dig, has_succeeded
from tokenmill_ops.batch.worksheet import Result, Worksheet

_ENDPOINT_BY_FIELD = {
    "messages": "/v1/chat/completions",
    "documents": "/v1/rerank",
    "encoding_format": "/v1/embeddings",
    "input": "/v1/responses",
    "prompt": "/v1/completions",
}
_TABLE_SUFFIXES = (".csv", ".tsv")


class JsonlLayout:
    has_own_ids, output_encoding, drops_edits = True, "utf-8", False

    def __init__(self, source: Path, target: Path, endpoint: str | None) -> None:
        self._source, self._target = source, target
        self.endpoint = endpoint or _find_endpoint(source)

    def read_input(self, sheet: Worksheet) -> None:
        """As the server does. It will see only some of the rows, under other line numbers."""
        with self._source.open("rb") as file:
            faults = survey_file(file, self.endpoint, sheet.add_row).faults
        if faults:
            raise Faulty(*(fault.message for fault in faults))

    def read_output(self, sheet: Worksheet, stamp_old: Stamper) -> Iterator[Result]:
        return read_good_results(self._target, stamp_old)

    def heading(self) -> str:
        return ""

    def render(self, cells: bytes, result: Result) -> Rendered:
        if result.stamp is None:
            error = {"code": "not_run", "message": NOT_RUN}
            line = json.dumps({"custom_id": result.custom_id, "response": None, "error": error})
            return Rendered(f"{line}\n", Stamp("", FAILED), NOT_RUN)
        has_failed = result.stamp.ending == FAILED
        cause = dig(json.loads(result.line), "error", "message") if has_failed else ""
        return Rendered(f"{result.line.decode()}\n", result.stamp, cause)

    def name_row(self, custom_id: str) -> str:
        return repr(custom_id)


def read_results(lines: Iterable[bytes], stamp_old: Stamper) -> Iterator[Result]:
    """Raises ValueError, with the line's number, at a line that is no result."""
    for number, raw in enumerate(lines, 1):
        if not (line := raw.removeprefix(b"\xef\xbb\xbf").strip()):
            continue
        try:
            result: dict[str, Any] = msgspec.json.decode(line, type=dict)
        except (ValueError, RecursionError):
            result = {}
        has_outcome = result.keys() & {"response", "error", "columns"}
        if not (has_outcome and isinstance(result.get("custom_id"), str)):
            raise ValueError(f"line {number} is not a result of a batch")
        stamp = Stamp.parse(result.get(STAMP_FIELD))
        if stamp is None and (stamp := stamp_old(result)):
            line = b'%b,"%b":"%b"}' % (line[:-1], STAMP_FIELD.encode(), str(stamp).encode())
        if stamp or has_succeeded(result):
            yield Result(result["custom_id"], stamp, line)


def read_good_results(path: Path, stamp_old: Stamper) -> Iterator[Result]:
    with path.open("rb") as file:
        try:
            results = read_results(file, stamp_old)
            yield from (each for each in results if not each.stamp or each.stamp.is_good)
        except ValueError as error:
            raise in_the_way(path, str(error)) from None


def in_the_way(path: Path, cause: str) -> StartupError:
    return StartupError(
        f"{path} is in the way: {cause}. Mend it, choose another output, or give --fresh to "
        "rename it and run every row"
    )


def _find_endpoint(source: Path) -> str:
    with source.open("rb") as file, closing(read_lines(file)) as lines:
        first = next(lines, Fault("empty_file", "The file has no rows."))
    if isinstance(first, Fault):
        if source.suffix.lower() in _TABLE_SUFFIXES:
            raise StartupError(f'{source}: a table needs a prompt, as --prompt "Mood of: {{text}}"')
        raise StartupError(f"{source}: {first.message}")
    if first.url:
        return endpoint_of(first.url)
    for name, endpoint in _ENDPOINT_BY_FIELD.items():
        if name in json.loads(first.body):
            return endpoint
    raise StartupError(f"{source}: line {first.number} has no 'url'; give --batch-endpoint")
