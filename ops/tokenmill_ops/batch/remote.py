"""One batch on the server: its creation, its progress and its files, through any outage."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from rich.console import Console
from rich.progress import wrap_file

from tokenmill.errors import StartupError
from tokenmill_api.batches.lines import Line, read_lines
from tokenmill_ops.batch.bookmark import Bookmark
from tokenmill_ops.batch.client import Client, NotFound, Unavailable
from tokenmill_ops.batch.meter import Meter
from tokenmill_ops.batch.paths import bookmark_path
from tokenmill_ops.batch.stamps import Request

T = TypeVar("T")

ENDINGS = ("completed", "failed", "expired", "cancelled")

_FIRST_POLL_SECONDS, _POLL_SECONDS, _RETRY_SECONDS = 0.1, 1.0, 1.0
_LONGEST_OUTAGE_SECONDS = 600


@dataclass(frozen=True, slots=True)
class Remote:
    client: Client
    console: Console
    target: Path
    window: str

    def upload(self, mark: Bookmark, name: str, file: BinaryIO) -> None:
        mark.save(bookmark_path(self.target))
        name = name.encode(errors="replace").decode()
        mark.file_id = self._patiently(lambda: self._upload(name, file, f"{mark.key}-file"))
        mark.save(bookmark_path(self.target))

    def create(self, mark: Bookmark) -> str:
        """Finds the batch instead, if an earlier try created it and saw no reply."""
        file_id, endpoint, key = str(mark.file_id), mark.digest.split()[-1], f"{mark.key}-batch"
        mark.batch_id = self._patiently(
            lambda: self.client.create(file_id, endpoint, self.window, key)
        )
        mark.save(bookmark_path(self.target))
        self.console.print(f"Created {mark.batch_id}.")
        return mark.batch_id

    def retrieve(self, batch_id: str) -> dict[str, Any]:
        return self._patiently(lambda: self.client.retrieve(batch_id))

    def cancel(self, batch_id: str) -> None:
        self._patiently(lambda: self.client.cancel(batch_id))

    def follow(self, batch_id: str) -> dict[str, Any]:
        pause = _FIRST_POLL_SECONDS
        with Meter(self.console) as meter:
            while True:
                meter.show(batch := self.retrieve(batch_id))
                if batch["status"] in ENDINGS:
                    return batch
                time.sleep(pause := min(pause * 1.25, _POLL_SECONDS))

    def requests_of(self, batch_id: str) -> Iterator[tuple[str, Request]]:
        """Empty if the server no longer has the batch or its input."""
        try:
            batch = self.retrieve(batch_id)
            with self.download(batch["input_file_id"]) as file:
                for line in read_lines(file):
                    if isinstance(line, Line):
                        yield line.custom_id, Request.of(batch["endpoint"], line.body)
        except NotFound:
            return

    @contextmanager
    def download(self, file_id: str) -> Iterator[BinaryIO]:
        with self.scratch_file() as file:

            def attempt() -> None:
                file.seek(0)
                file.truncate()
                self.client.download(file_id, file)

            self._patiently(attempt)
            file.seek(0)
            yield file

    def scratch_file(self) -> BinaryIO:
        return cast(BinaryIO, tempfile.TemporaryFile(dir=self.target.parent))

    def _upload(self, name: str, file: BinaryIO, key: str) -> str:
        size = file.seek(0, 2)
        file.seek(0)
        with ExitStack() as stack:
            if self.console.is_terminal:
                bar = wrap_file(file, size, description="uploading", console=self.console)
                file = stack.enter_context(bar)
            return self.client.upload(name, file, key)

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
