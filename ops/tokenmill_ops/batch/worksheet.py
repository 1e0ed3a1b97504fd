"""Pairs the input's rows with results, in a temporary database so that memory stays bounded."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from enum import IntEnum
from typing import NamedTuple

from tokenmill_api.batches.lines import Line
from tokenmill_api.batches.scratch import temporary_database
from tokenmill_ops.batch.stamps import Request, Stamp

_SCHEMA = """
CREATE TABLE rows (
    number INTEGER PRIMARY KEY, custom_id TEXT, digest TEXT, token_limit INTEGER,
    has_format INTEGER, body BLOB, cells BLOB);
CREATE UNIQUE INDEX rows_by_id ON rows (custom_id);
CREATE INDEX rows_by_digest ON rows (digest, token_limit);
CREATE TABLE sent (
    batch_id TEXT, custom_id TEXT, digest TEXT, token_limit INTEGER, has_format INTEGER,
    PRIMARY KEY (batch_id, custom_id)) WITHOUT ROWID;
CREATE TABLE lines (id INTEGER PRIMARY KEY, hash BLOB UNIQUE, is_set_aside INTEGER, line BLOB);
CREATE TABLE results (
    id INTEGER PRIMARY KEY, custom_id TEXT, digest TEXT, ending TEXT, tokens INTEGER,
    is_good INTEGER, origin INTEGER, mark TEXT, row INTEGER);
CREATE INDEX results_by_id ON results (custom_id, digest);
CREATE INDEX results_by_row ON results (row) WHERE row IS NOT NULL;
CREATE INDEX free_by_mark ON results (mark, digest) WHERE row IS NULL;
CREATE INDEX free_by_tokens ON results (digest, origin, tokens) WHERE row IS NULL;
CREATE INDEX free_by_ending ON results (digest, origin, ending) WHERE row IS NULL;
"""
_IS_MISSING = "length(body) AND NOT EXISTS (SELECT 1 FROM results WHERE row = rows.number)"
_FITS = ("tokens <= coalesce(:limit, 1e18)", "ending = :cut")
_ANSWERS = f"digest = :digest AND row IS NULL AND ({' OR '.join(_FITS)})"
_IN_PLACE = "SELECT id FROM results INDEXED BY results_by_id WHERE custom_id = :custom_id"
_OWN = f"{_IN_PLACE} AND {_ANSWERS} ORDER BY origin, id DESC"
_UNMOVED = f"{_IN_PLACE} AND mark = :mark AND {_ANSWERS} ORDER BY id DESC"
_MOVED = f"SELECT id FROM results WHERE mark = :mark AND {_ANSWERS} ORDER BY id DESC"
_FREE = "SELECT id FROM results WHERE digest = :digest AND origin = {} AND row IS NULL AND {}"


class Origin(IntEnum):
    """Of two good results for one row, the one that comes first here is used."""

    OUTPUT = 0
    BATCH = 1
    SET_ASIDE = 2


class Result(NamedTuple):
    custom_id: str
    stamp: Stamp | None
    line: bytes
    """A JSON object on one line, with the other two in it."""
    mark: str = ""
    """Of the table's row that it was written beside."""


def mark_of(cells: bytes) -> str:
    """Tells rows with equal requests apart, whose answers a person may have changed."""
    return hashlib.sha256(cells).hexdigest()[:8]


class Worksheet:
    """Holds a copy of the input, which may be edited while a batch runs."""

    def __init__(self, database: sqlite3.Connection, endpoint: str, *, has_own_ids: bool) -> None:
        """Without `has_own_ids` an id is only a row's place, and results follow their requests."""
        self._run = database.execute
        self._endpoint, self._has_own_ids = endpoint, has_own_ids

    def add_row(self, line: Line, cells: bytes = b"") -> None:
        """A row without a body is not run."""
        request = Request.of(self._endpoint, line.body)
        values = (line.number, line.custom_id, *request, line.body, cells)
        self._run("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", values)

    def request_of(self, custom_id: str) -> Request | None:
        return self._request("rows WHERE custom_id = ?", custom_id)

    def asks(self, digest: str) -> bool:
        return self._request("rows WHERE digest = ?", digest) is not None

    def note_sent(self, batch_id: str, requests: Iterable[tuple[str, Request]]) -> None:
        for custom_id, request in requests:
            values = (batch_id, custom_id, *request)
            self._run("INSERT OR REPLACE INTO sent VALUES (?, ?, ?, ?, ?)", values)

    def note_rows_sent(self, batch_id: str, *, only_missing: bool) -> None:
        self._run(
            "INSERT OR REPLACE INTO sent SELECT ?, custom_id, digest, token_limit, has_format "
            f"FROM rows WHERE {_IS_MISSING if only_missing else 1}",
            (batch_id,),
        )

    def sent(self, batch_id: str, custom_id: str) -> Request | None:
        return self._request("sent WHERE batch_id = ? AND custom_id = ?", batch_id, custom_id)

    def needs_all_of(self, batch_id: str) -> bool:
        """Whether each of the batch's requests is that of a row without a good result."""
        same_id = "rows.custom_id = sent.custom_id" if self._has_own_ids else 1
        query = f"""
            SELECT min(EXISTS (
                SELECT 1 FROM rows WHERE {same_id} AND rows.digest = sent.digest
                AND rows.token_limit IS sent.token_limit AND {_IS_MISSING}))
            FROM sent WHERE batch_id = ?"""
        return bool(self._run(query, (batch_id,)).fetchone()[0])

    def add_results(self, results: Iterable[Result], origin: Origin) -> None:
        """A result without a stamp is a good one whose request is unknown. It fits no row."""
        for custom_id, stamp, line, mark in results:
            values = (hashlib.sha256(line).digest()[:16], origin is Origin.SET_ASIDE, line)
            [(result_id,)] = self._run(
                "INSERT INTO lines VALUES (NULL, ?, ?, ?) ON CONFLICT (hash) "
                "DO UPDATE SET is_set_aside = is_set_aside OR excluded.is_set_aside RETURNING id",
                values,
            )
            digest, ending = stamp or ("", "")
            tokens = int(ending) if ending.isdigit() else None
            is_good = not stamp or stamp.is_good
            self._run(
                "INSERT OR IGNORE INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?, NULL)",
                (result_id, custom_id, digest, ending, tokens, is_good, origin, mark),
            )

    def forget_results(self) -> None:
        self._run("DELETE FROM results")
        self._run("DELETE FROM lines")

    def match(self) -> None:
        """Gives each row a good result, if there is one. No result serves two rows."""
        self._run("UPDATE results SET row = NULL WHERE row IS NOT NULL")
        for query in [_OWN] if self._has_own_ids else [_UNMOVED, _MOVED, _OWN]:
            self._claim([query])
        if not self._has_own_ids:
            self._claim([_FREE.format(int(origin), fit) for origin in Origin for fit in _FITS])

    def count(self) -> tuple[int, int]:
        """The rows with a good result, and those that need one."""
        query = "SELECT (SELECT count(row) FROM results), count(*) FROM rows WHERE length(body)"
        good, total = self._run(query).fetchone()
        return good, total

    def missing(self) -> Iterator[tuple[str, bytes]]:
        """The id and the body of each row without a good result."""
        return self._run(f"SELECT custom_id, body FROM rows WHERE {_IS_MISSING} ORDER BY number")

    def merged(self) -> Iterator[tuple[bytes, Result]]:
        """In input order: each row's cells, and its good result or else its latest failure."""
        query = """
            SELECT rows.custom_id, cells, results.digest, ending, line FROM rows
            LEFT JOIN results ON results.id = coalesce(
                (SELECT id FROM results WHERE row = rows.number),
                (SELECT max(id) FROM results INDEXED BY results_by_id
                 WHERE custom_id = rows.custom_id AND digest = rows.digest AND NOT is_good))
            LEFT JOIN lines ON lines.id = results.id ORDER BY number"""
        for custom_id, cells, digest, ending, line in self._run(query):
            yield cells, Result(custom_id, Stamp(digest, ending) if line else None, line or b"{}")

    def count_unused(self) -> int:
        """The good results that no row has, and that are not set aside yet."""
        query = "SELECT count(*) FROM results WHERE is_good AND row IS NULL AND origin != ?"
        return int(self._run(query, (Origin.SET_ASIDE,)).fetchone()[0])

    def spare_lines(self, *, is_output_current: bool) -> Iterator[bytes]:
        """The good results that the output on disk may lack, or is about to."""
        also = "0" if is_output_current else "is_set_aside"
        return self._good_lines(f"row IS NULL OR {also}")

    def lines_outside_output(self) -> Iterator[bytes]:
        return self._good_lines(f"is_set_aside OR origin = {int(Origin.BATCH)}")

    def _good_lines(self, condition: str) -> Iterator[bytes]:
        query = f"SELECT line FROM results JOIN lines USING (id) WHERE is_good AND ({condition})"
        return (line for (line,) in self._run(f"{query} ORDER BY id"))

    def _request(self, source: str, *values: str) -> Request | None:
        found = self._run(f"SELECT digest, token_limit, has_format FROM {source}", values)
        return next((Request(*each) for each in found), None)

    def _claim(self, queries: list[str]) -> None:
        rows = self._run(
            "SELECT number, custom_id, digest, token_limit, cells FROM rows "
            f"WHERE {_IS_MISSING} AND digest IN (SELECT digest FROM results WHERE row IS NULL) "
            "ORDER BY number"
        )
        for number, custom_id, digest, limit, cells in rows:
            cut = Request(digest, limit, has_format=False).cut_ending
            values = {"custom_id": custom_id, "digest": digest, "limit": limit, "cut": cut}
            values["mark"] = mark_of(cells)
            for query in queries:
                if found := self._run(f"{query} LIMIT 1", values).fetchone():
                    self._run("UPDATE results SET row = ? WHERE id = ?", (number, found[0]))
                    break


def worksheet_database() -> closing[sqlite3.Connection]:
    return temporary_database(_SCHEMA)
