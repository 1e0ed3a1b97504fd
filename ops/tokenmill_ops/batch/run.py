"""From a file of requests to a file of results, however often it is interrupted."""

import hashlib
import heapq
import json
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

import msgspec
from rich.console import Console
from rich.progress import wrap_file

from tokenmill.errors import StartupError
from tokenmill_api.batches.lines import Fault, endpoint_of, read_lines
from tokenmill_ops.batch.bookmark import Bookmark, load_bookmark
from tokenmill_ops.batch.client import Client, NotFound, Unavailable
from tokenmill_ops.batch.meter import Meter

T = TypeVar("T")

FAILED, INTERRUPTED = 1, 130

_ENDINGS = ("completed", "failed", "expired", "cancelled")
_ENDPOINT_BY_FIELD = {
    "messages": "/v1/chat/completions",
    "input": "/v1/responses",
    "prompt": "/v1/completions",
}
_FIRST_POLL_SECONDS, _POLL_SECONDS, _RETRY_SECONDS = 0.1, 1.0, 1.0
_LONGEST_OUTAGE_SECONDS = 600
_FAULTS_SHOWN = 10


def run_batch(client: Client, source: Path, target: Path, endpoint: str | None, window: str) -> int:
    """Returns the exit status."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        _check_paths(source, target)
        run = _Run(client, console, source, target, endpoint or _find_endpoint(source), window)
        client.check()
        return run.finish(run.follow(run.attach()))
    except KeyboardInterrupt:
        console.print("Interrupted. A batch that was created runs on; run this again to reattach.")
        return INTERRUPTED
    except OSError as error:
        raise StartupError(f"{error.filename or target}: {error.strerror or error}") from None


@dataclass(frozen=True, slots=True)
class _Run:
    client: Client
    console: Console
    source: Path
    target: Path
    endpoint: str
    window: str

    @property
    def bookmark_path(self) -> Path:
        return _beside(self.target, ".batch")

    def attach(self) -> str:
        """The id of the batch for this file: an earlier run's, or a new one."""
        with self.source.open("rb") as file:
            digest = f"{hashlib.file_digest(file, 'sha256').hexdigest()} {self.endpoint}"
        earlier = load_bookmark(self.bookmark_path)
        if earlier and earlier.digest == digest:
            try:
                return self._submit(earlier)
            except NotFound:
                self._give_up_on(earlier)
        elif earlier and earlier.batch_id:
            self.console.print(f"{self.source} has changed; leaving {earlier.batch_id} as it is.")
        return self._submit(Bookmark(digest=digest, caller=self.client.caller))

    def follow(self, batch_id: str) -> dict[str, Any]:
        pause = _FIRST_POLL_SECONDS
        with Meter(self.console) as meter:
            while True:
                batch = self._patiently(lambda: self.client.retrieve(batch_id))
                meter.show(batch)
                if batch["status"] in _ENDINGS:
                    return batch
                time.sleep(pause := min(pause * 1.25, _POLL_SECONDS))

    def finish(self, batch: dict[str, Any]) -> int:
        if batch["status"] == "failed":
            self._report_faults(batch["errors"]["data"])
        else:
            self._save(batch)
            self._report_counts(batch)
        self.bookmark_path.unlink(missing_ok=True)
        is_whole = batch["status"] == "completed" and not batch["request_counts"]["failed"]
        return 0 if is_whole else FAILED

    def _give_up_on(self, mark: Bookmark) -> None:
        if mark.batch_id and mark.caller not in (None, self.client.caller):
            raise StartupError(
                f"{mark.batch_id} was created with another URL or key. Use those to reattach, "
                f"or delete {self.bookmark_path} to start a new batch"
            )
        name = mark.batch_id or "the uploaded file"
        self.console.print(f"The server no longer has {name}; starting anew.")

    def _submit(self, mark: Bookmark) -> str:
        if mark.batch_id:
            self.client.retrieve(mark.batch_id)
            self.console.print(f"Reattached to {mark.batch_id}.")
            return mark.batch_id
        mark.save(self.bookmark_path)
        file_id = mark.file_id = mark.file_id or self._patiently(lambda: self._upload(mark.key))
        mark.save(self.bookmark_path)
        key = f"{mark.key}-batch"
        mark.batch_id = self._patiently(
            lambda: self.client.create(file_id, self.endpoint, self.window, key)
        )
        mark.save(self.bookmark_path)
        self.console.print(f"Created {mark.batch_id}.")
        return mark.batch_id

    def _upload(self, key: str) -> str:
        name = self.source.name.encode(errors="replace").decode()
        with self.source.open("rb") as file, ExitStack() as stack:
            shown: BinaryIO = file
            if self.console.is_terminal:
                size = self.source.stat().st_size
                bar = wrap_file(file, size, description="uploading", console=self.console)
                shown = stack.enter_context(bar)
            return self.client.upload(name, shown, f"{key}-file")

    def _save(self, batch: dict[str, Any]) -> None:
        """Every row has a line in the output. The failed ones are in the errors file too."""
        with (
            self._download(batch["output_file_id"]) as output,
            self._download(batch["error_file_id"]) as errors,
        ):
            draft = _beside(self.target, ".tmp")
            with draft.open("wb") as merged:
                # A line starts with its id, and the ids sort by row.
                merged.writelines(heapq.merge(output, errors))
            draft.replace(self.target)
            errors_path(self.target).unlink(missing_ok=True)
            if batch["error_file_id"]:
                errors.seek(0)
                with errors_path(self.target).open("wb") as kept:
                    shutil.copyfileobj(errors, kept)

    def _download(self, file_id: str | None) -> BinaryIO:
        file = cast(BinaryIO, tempfile.TemporaryFile(dir=self.target.parent))  # noqa: SIM115

        def attempt(file_id: str) -> None:
            file.seek(0)
            file.truncate()
            self.client.download(file_id, file)

        if file_id:
            try:
                self._patiently(lambda: attempt(file_id))
            except NotFound as error:
                self.bookmark_path.unlink(missing_ok=True)
                raise StartupError(f"{error} Run this again to start a new batch.") from None
        file.seek(0)
        return file

    def _report_counts(self, batch: dict[str, Any]) -> None:
        counts, say = batch["request_counts"], self.console.print
        say(f"{counts['completed']:,} of {counts['total']:,} rows completed: {self.target}")
        if counts["failed"]:
            with errors_path(self.target).open("rb") as errors:
                first = msgspec.json.decode(errors.readline())
            say(f"{counts['failed']:,} failed: see {errors_path(self.target)}")
            say(f"The first is {first['custom_id']!r}: {first['error']['message']}")

    def _report_faults(self, faults: list[dict[str, Any]]) -> None:
        for fault in faults[:_FAULTS_SHOWN]:
            self.console.print(f"{self.source}: {fault['message']}")
        if len(faults) > _FAULTS_SHOWN:
            self.console.print(f"{self.source}: and at least {len(faults) - _FAULTS_SHOWN} more.")

    def _patiently(self, call: Callable[[], T]) -> T:
        """A batch outlasts a restart of the server, so its client does too."""
        gives_up_at = None
        while True:
            try:
                return call()
            except Unavailable as error:
                if gives_up_at is None:
                    gives_up_at = time.monotonic() + _LONGEST_OUTAGE_SECONDS
                    self.console.print(f"Trying again: {error}")
                elif time.monotonic() > gives_up_at:
                    raise StartupError(f"{error} Run this again to reattach.") from None
            time.sleep(_RETRY_SECONDS)


def errors_path(target: Path) -> Path:
    return target.with_name(f"{target.stem}.errors{target.suffix}")


def _beside(target: Path, suffix: str) -> Path:
    return target.with_name(target.name + suffix)


def _check_paths(source: Path, target: Path) -> None:
    """Now, and not after a night's work."""
    if not source.is_file():
        raise StartupError(f"{source} is not a file")
    if not target.parent.is_dir():
        raise StartupError(f"the output's folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise StartupError(f"the output {target} must be an ordinary file")
    companions = [_beside(target, suffix) for suffix in (".tmp", ".batch", ".batch.tmp")]
    for written in (target, errors_path(target), *companions):
        if written.exists() and written.samefile(source):
            raise StartupError(f"the results would overwrite {source}: choose another output")


def _find_endpoint(source: Path) -> str:
    with source.open("rb") as file, closing(read_lines(file)) as lines:
        first = next(lines, Fault("empty_file", "The file has no rows."))
    if isinstance(first, Fault):
        raise StartupError(f"{source}: {first.message}")
    if first.url:
        return endpoint_of(first.url)
    for name, endpoint in _ENDPOINT_BY_FIELD.items():
        if name in json.loads(first.body):
            return endpoint
    raise StartupError(f"{source}: line {first.number} has no 'url'; give --batch-endpoint")
