"""From an input to its results, however often it is interrupted or edited."""

import hashlib
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from rich.console import Console

from tokenmill.errors import StartupError
from tokenmill_ops.batch.bookmark import Bookmark, load_bookmark
from tokenmill_ops.batch.client import Client, NotFound
from tokenmill_ops.batch.jsonl import JsonlLayout, read_results
from tokenmill_ops.batch.layout import Faulty, Layout
from tokenmill_ops.batch.output import Output
from tokenmill_ops.batch.paths import bookmark_path, check_paths, locked
from tokenmill_ops.batch.paths import errors_path as errors_path  # a released name
from tokenmill_ops.batch.remote import Remote
from tokenmill_ops.batch.remote import T as T  # a released name
from tokenmill_ops.batch.stamps import Stamp
from tokenmill_ops.batch.table import TableLayout, TableOptions
from tokenmill_ops.batch.worksheet import Origin, Worksheet, worksheet_database

FAILED, INTERRUPTED = 1, 130

_RUNNING = ("validating", "in_progress")
_STOPPED = ("cancelling", "cancelled", "expired")
_FAULTS_SHOWN = 10


def run_batch(
    client: Client,
    source: Path,
    target: Path,
    endpoint: str | None,
    window: str,
    *,
    table: TableOptions | None = None,
    is_fresh: bool = False,
) -> int:
    """Returns the exit status. With `table` the input is a table, and else a file of requests."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        check_paths(source, target)
        layout: Layout = (
            TableLayout(source, target, table, client, console.print)
            if table
            else JsonlLayout(source, target, endpoint)
        )
        client.check()
        with locked(target), worksheet_database() as database:
            sheet = Worksheet(database, layout.endpoint, has_own_ids=layout.has_own_ids)
            layout.read_input(sheet)
            remote = Remote(client, console, target, window)
            output = Output(target, layout, sheet, remote)
            is_whole = _Run(remote, sheet, output, source, layout.endpoint).finish(is_fresh)
        return 0 if is_whole else FAILED
    except Faulty as faulty:
        for fault in faulty.args[:_FAULTS_SHOWN]:
            console.print(f"{source}: {fault}")
        if len(faulty.args) > _FAULTS_SHOWN:
            console.print(f"{source}: and at least {len(faulty.args) - _FAULTS_SHOWN} more.")
        return FAILED
    except KeyboardInterrupt:
        console.print("Interrupted. A batch that was created runs on; run this again to reattach.")
        return INTERRUPTED
    except OSError as error:
        raise StartupError(f"{error.filename or target}: {error.strerror or error}") from None
    except sqlite3.OperationalError as error:
        raise StartupError(f"cannot keep the rows in TMPDIR: {error}") from None


@dataclass(frozen=True, slots=True)
class _Run:
    remote: Remote
    sheet: Worksheet
    output: Output
    source: Path
    endpoint: str

    @property
    def bookmark_path(self) -> Path:
        return bookmark_path(self.remote.target)

    def say(self, text: str) -> None:
        self.remote.console.print(text)

    def finish(self, is_fresh: bool) -> bool:
        """Returns whether every row has a good result."""
        earlier = load_bookmark(self.bookmark_path)
        # An interrupted fresh start has put the old results away already.
        discards = is_fresh and not (earlier and earlier.is_fresh)
        if earlier or not discards:
            self.output.load_unused()
        if not discards:
            self.output.load()
        batch = self._find(earlier, discards) if earlier else None
        if not (earlier and batch and self._take_over(earlier, batch, discards)):
            if discards:
                self.output.start_afresh()
            self._run_missing(is_fresh)
        is_whole = self.output.save()
        self.bookmark_path.unlink(missing_ok=True)
        return is_whole

    def _find(self, mark: Bookmark, discards: bool) -> dict[str, Any] | None:
        if not (mark.batch_id or mark.file_id):
            return None
        try:
            return self.remote.retrieve(mark.batch_id or self.remote.create(mark))
        except NotFound:
            is_anothers = mark.caller not in (None, self.remote.client.caller)
            if mark.batch_id and is_anothers and not discards:
                raise StartupError(
                    f"{mark.batch_id} was created with another URL or key. Use those to reattach, "
                    f"or delete {self.bookmark_path} to start a new batch"
                ) from None
            name = mark.batch_id or "the uploaded file"
            self.say(f"The server no longer has {name}; starting anew.")
            return None

    def _take_over(self, mark: Bookmark, batch: dict[str, Any], discards: bool) -> bool:
        """Collects an earlier run's batch. Returns whether this run ends with it."""
        batch_id, status = batch["id"], batch["status"]
        self.say(f"Reattached to {batch_id}.")
        is_current = self._recall_requests(mark, batch_id) and not discards
        is_outdated = discards or not (is_current or self.sheet.needs_all_of(batch_id))
        if is_outdated and status in _RUNNING:
            self.say("Not all of it is still wanted. Cancelling it, and keeping its finished rows.")
            self.remote.cancel(batch_id)
        ended = self.remote.follow(batch_id)
        if ended["status"] == "failed" and not is_current:
            return False
        self._collect(ended)
        if is_current and status not in _STOPPED:
            return True
        if ended["status"] == "cancelled" and status in _RUNNING and not is_outdated:
            return True  # somebody has just asked for the work to stop
        self.output.hold_results()
        self.sheet.match()
        return False

    def _recall_requests(self, mark: Bookmark, batch_id: str) -> bool:
        """Notes what the batch was asked. Returns whether that is what this run would ask."""
        if mark.digest == self._encode_missing():
            self.sheet.note_rows_sent(batch_id, only_missing=True)
            return True
        with self.source.open("rb") as file:
            whole = f"{hashlib.file_digest(file, 'sha256').hexdigest()} {self.endpoint}"
        if mark.digest == whole:  # release 1 sent the input as it is
            self.sheet.note_rows_sent(batch_id, only_missing=False)
            return True
        self.sheet.note_sent(batch_id, self.remote.requests_of(batch_id))
        return False

    def _run_missing(self, is_fresh: bool) -> None:
        good, total = self.sheet.count()
        if good or self.sheet.count_unused():
            self.say(f"{good:,} of {total:,} rows have a result already; {total - good:,} to run.")
        if good == total:
            return
        with self.remote.scratch_file() as file:
            digest, caller = self._encode_missing(file), self.remote.client.caller
            mark = Bookmark(digest=digest, caller=caller, is_fresh=is_fresh)
            self.remote.upload(mark, self.source.name, file)
        batch_id = self.remote.create(mark)
        self.sheet.note_rows_sent(batch_id, only_missing=True)
        self._collect(self.remote.follow(batch_id))

    def _encode_missing(self, file: BinaryIO | None = None) -> str:
        """Writes the batch file of the rows without a good result, and returns its digest."""
        digest, encode = hashlib.sha256(), msgspec.json.encode
        shape = b'{"custom_id":%b,"method":"POST","url":%b,"body":%b}\n'
        for custom_id, body in self.sheet.missing():
            digest.update(line := shape % (encode(custom_id), encode(self.endpoint), body))
            if file:
                file.write(line)
        return f"{digest.hexdigest()} {self.endpoint}"

    def _collect(self, batch: dict[str, Any]) -> None:
        def stamp(result: dict[str, Any]) -> Stamp | None:
            request = self.sheet.sent(batch["id"], result["custom_id"])
            return request.stamp(result) if request else None

        if batch["status"] == "failed":
            self.bookmark_path.unlink(missing_ok=True)
            raise Faulty(*(fault["message"] for fault in batch["errors"]["data"]))
        for file_id in filter(None, (batch["output_file_id"], batch["error_file_id"])):
            try:
                with self.remote.download(file_id) as file:
                    self.sheet.add_results(read_results(file, stamp), Origin.BATCH)
            except NotFound as error:
                self.output.hold_results()
                self.bookmark_path.unlink(missing_ok=True)
                raise StartupError(f"{error} Run this again to start a new batch.") from None
            except ValueError as error:
                raise StartupError(f"the server's file {file_id} is damaged: {error}") from None
