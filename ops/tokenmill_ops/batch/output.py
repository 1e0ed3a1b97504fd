"""Reads what earlier runs left, and replaces it so that each good result is on disk throughout."""

import itertools
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tokenmill_ops.batch.jsonl import read_good_results
from tokenmill_ops.batch.layout import Layout, Say
from tokenmill_ops.batch.paths import backup_path, errors_path, replacing, unused_path
from tokenmill_ops.batch.remote import Remote
from tokenmill_ops.batch.stamps import BROKEN, CUT, EMPTY, FAILED, Stamp, has_succeeded
from tokenmill_ops.batch.worksheet import Origin, Worksheet

_RESULT_ID = re.compile(r"batch_req_(\w+)[0-9a-f]{6}")
_MOST_OLD_BATCHES = 16  # in another server's output, every line seems to be of another batch


class Output:
    def __init__(self, path: Path, layout: Layout, sheet: Worksheet, remote: Remote) -> None:
        self._path, self._layout, self._sheet, self._remote = path, layout, sheet, remote
        self._say: Say = remote.console.print
        self._read_version: tuple[int, int] | None = None
        self._old_batches: set[str] = set()
        self._trusted = 0

    def load_unused(self) -> None:
        if (path := unused_path(self._path)).exists():
            self._sheet.add_results(read_good_results(path, lambda _: None), Origin.SET_ASIDE)

    def load(self) -> None:
        """Reads the output if it has changed since the last call, and matches the rows."""
        if self._path.exists():
            status = self._path.stat()
            if status.st_size and (status.st_mtime_ns, status.st_size) != self._read_version:
                self._read_version, self._trusted = (status.st_mtime_ns, status.st_size), 0
                results = self._layout.read_output(self._sheet, self._stamp_old)
                self._sheet.add_results(results, Origin.OUTPUT)
                if self._trusted:
                    self._say(
                        f"{self._path} does not record the requests of {self._trusted:,} results, "
                        "so they are matched by custom_id alone. If you have edited those rows, "
                        "delete their results, or give --fresh."
                    )
        self._sheet.match()

    def hold_results(self) -> None:
        """Saves a batch's good results while the output waits for another batch."""
        self._set_aside(self._sheet.lines_outside_output())

    def start_afresh(self) -> None:
        for path in (self._path, unused_path(self._path)):
            if path.exists():
                self._say(f"Renamed {path} to {path.rename(backup_path(path))}.")
        errors_path(self._path).unlink(missing_ok=True)
        self._sheet.forget_results()

    def save(self) -> bool:
        """Prints the summary, and returns whether every row has a good result."""
        self.load()
        self._set_aside(self._sheet.spare_lines(is_output_current=False))
        if self._layout.drops_edits and self._path.exists():
            copy = shutil.copy2(self._path, backup_path(self._path))
            self._say(f"{self._path} had columns or rows that it no longer has. See {copy}.")
        counts, firsts = self._write()
        self._set_aside(self._sheet.spare_lines(is_output_current=True))
        self._summarize(counts, firsts)
        return not (counts[FAILED] or counts[BROKEN])

    def _write(self) -> tuple[Counter[str], dict[str, str]]:
        """Every row is in the output. The failed ones are in the errors file too."""
        counts: Counter[str] = Counter()
        firsts: dict[str, str] = {}
        layout, errors = self._layout, None
        with ExitStack() as stack:
            output = stack.enter_context(replacing(self._path, layout.output_encoding))
            output.write(layout.heading())
            for cells, result in self._sheet.merged():
                text, stamp, cause = layout.render(cells, result)
                output.write(text)
                kind = stamp.ending.rstrip("0123456789")
                counts[kind] += 1
                if kind not in firsts:
                    firsts[kind] = layout.name_row(result.custom_id) + (cause and f": {cause}")
                if kind == FAILED:
                    if errors is None:
                        draft = replacing(errors_path(self._path), layout.output_encoding)
                        (errors := stack.enter_context(draft)).write(layout.heading())
                    errors.write(text)
        if errors is None:
            errors_path(self._path).unlink(missing_ok=True)
        return counts, firsts

    def _summarize(self, counts: Counter[str], firsts: dict[str, str]) -> None:
        say, failed, truncated = self._say, counts[FAILED], counts[BROKEN] + counts[CUT]
        say(
            f"{counts['']:,} of {counts.total():,} rows completed, {failed:,} failed, "
            f"{truncated:,} truncated: {self._path}"
        )
        if counts[EMPTY]:
            say(f"{counts[EMPTY]:,} had nothing in the prompt's columns, and were not run.")
        for kind, what in ((BROKEN, "under a format"), (CUT, "in free text")):
            if counts[kind]:
                say(f"{counts[kind]:,} reached the token limit {what}. The first is {firsts[kind]}")
        if truncated:
            say("Raise max_tokens and run this again: rows that completed will not run.")
        if unused := self._sheet.count_unused():
            say(f"Earlier results that fit no row now: {unused:,}, in {unused_path(self._path)}")
        if failed:
            say(f"{failed:,} failed: see {errors_path(self._path)}")
            say(f"The first is {firsts[FAILED]}")

    def _set_aside(self, lines: Iterator[bytes]) -> None:
        if first := next(lines, None):
            with replacing(unused_path(self._path)) as file:
                file.writelines(line + b"\n" for line in itertools.chain([first], lines))
        else:
            unused_path(self._path).unlink(missing_ok=True)

    def _stamp_old(self, result: dict[str, Any]) -> Stamp | None:
        """Release 1 wrote no stamps, but a line's id names its batch, whose input may be there."""
        if not has_succeeded(result):
            return None
        match = _RESULT_ID.fullmatch(str(result.get("id")))
        batch_id = f"batch_{match[1]}" if match and match[1].isascii() else ""
        is_new = batch_id and batch_id not in self._old_batches
        if is_new and len(self._old_batches) < _MOST_OLD_BATCHES:
            self._old_batches.add(batch_id)
            self._sheet.note_sent(batch_id, self._remote.requests_of(batch_id))
        request = self._sheet.sent(batch_id, result["custom_id"])
        if request is None and (request := self._sheet.request_of(result["custom_id"])):
            self._trusted += 1
        return request.stamp(result) if request else None
