"""What a batch keeps in storage while it runs: a clean copy of its rows, and their results.

A row is `<custom_id as JSON> TAB <body>`. A result is `<row> <1 or 0> <JSON object>`, where 1 is
a success. A part is a file of results in any order, after a line that names the part before it.
"""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import msgspec

from tokenmill_api.files.storage import Storage
from tokenmill_api.ledger.records import Batch


class Result(NamedTuple):
    row: int
    is_success: bool
    fields: bytes
    """The `response` and the `error` of its line, as a JSON object."""

    def encode(self) -> bytes:
        return b"%d %d %b\n" % self


def scratch_path(batch: Batch, kind: str) -> str:
    """Every attempt writes to a path of its own, so a late one overwrites nothing."""
    return f"{batch.path}/{kind}-{secrets.token_hex(8)}"


def encode_row(custom_id: str, body: bytes) -> bytes:
    return b"%b\t%b\n" % (msgspec.json.encode(custom_id), body)


def split_row(line: bytes) -> tuple[bytes, bytes]:
    """Its custom_id and its body, both as JSON."""
    custom_id, _, body = line.partition(b"\t")
    return custom_id, body


def write_part(storage: Storage, path: str, previous_path: str, results: bytes) -> None:
    storage.write(path, b"%b\n%b" % (previous_path.encode(), results))


def read_results(storage: Storage, last_part: str, unspilled: bytes) -> Iterator[Result]:
    """In no order."""
    yield from map(_decode_result, unspilled.splitlines())
    path = last_part
    while path:
        with storage.open(path) as part:
            path = part.readline().decode().strip()
            yield from map(_decode_result, part)


def temporary_database(schema: str) -> closing[sqlite3.Connection]:
    """On local disk, with a small cache. It has no name, so a killed process leaves nothing."""
    database = sqlite3.connect("")
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -4096; {schema}")
    return closing(database)


def _decode_result(line: bytes) -> Result:
    row, outcome, fields = line.rstrip(b"\n").split(b" ", 2)
    return Result(int(row), outcome == b"1", fields)
