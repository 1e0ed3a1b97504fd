"""Where the bytes of files are: a folder, or any URL that fsspec knows. No path is a user's."""

import asyncio
import io
import os
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import BinaryIO, TypeVar, TypeVarTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem

from tokenmill.broker.address import public_url
from tokenmill.errors import StartupError

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

READ_BYTES = 2**20
# A writer holds one part in memory. S3 takes 10,000 parts of at least 5 MiB.
_PART_BYTES = 8 * 2**20
_S3_OPTIONS = {"fixed_upload_size": True}  # Cloudflare R2 refuses parts of unequal size
_THREADS = 16


def new_file_path() -> str:
    """Every attempt writes to a path of its own, so a late one overwrites nothing."""
    return f"bodies/{secrets.token_hex(16)}"


class Storage:
    """Its methods block, all but `run`."""

    def __init__(self, url: str) -> None:
        self.public_url = public_url(url) if "://" in url else url
        try:
            if "://" in url:
                options = _S3_OPTIONS if url.startswith("s3") else {}
                self._files, root = fsspec.url_to_fs(url, use_listings_cache=False, **options)
            else:
                self._files, root = LocalFileSystem(), os.path.abspath(url)  # noqa: PTH100
        except (ImportError, ValueError) as error:
            needs_extra = isinstance(error, ImportError) and url.startswith("s3")
            cause = "install tokenmill with its `s3` extra" if needs_extra else error
            raise StartupError(f"--files-url {self.public_url} cannot be used: {cause}") from None
        self._root = root.rstrip("/")
        self._is_local = isinstance(self._files, LocalFileSystem)
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="storage")

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """On threads that nothing else waits for."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    def check(self) -> None:
        path = new_file_path()
        try:
            self.write(path, b"")
        except Exception as error:  # each backend has its own
            raise StartupError(f"cannot write files to {self.public_url}: {error}") from error
        try:
            self.remove(path)
        except Exception as error:
            raise StartupError(f"cannot delete files from {self.public_url}: {error}") from error

    def open(self, path: str, buffer_bytes: int = READ_BYTES) -> BinaryIO:
        # fsspec's own readline copies a whole block for each line.
        raw = self._files.open(f"{self._root}/{path}", "rb", cache_type="none")
        return _Reader(raw, buffer_bytes)

    def create(self, path: str) -> "Writer":
        whole = f"{self._root}/{path}"
        if self._is_local:
            self._files.makedirs(whole.rpartition("/")[0], exist_ok=True)
        return Writer(self._files.open(whole, "wb", block_size=_PART_BYTES), self._is_local)

    @contextmanager
    def writing(self, path: str) -> Iterator["Writer"]:
        """Leaves the whole file or none."""
        writer = self.create(path)
        try:
            yield writer
            writer.finish()
        except BaseException:
            with suppress(Exception):
                writer.abort()
                self.remove(path)
            raise

    def write(self, path: str, content: bytes) -> None:
        with self.writing(path) as writer:
            writer.write(content)

    def remove(self, path: str) -> None:
        """A file or a folder, if it exists. Raises if any of it is left."""
        whole = f"{self._root}/{path}"
        with suppress(FileNotFoundError):
            self._files.rm(whole, recursive=True)
            # s3fs ignores the refusals in a bulk delete, and raises that of a single one.
            for left in self._files.find(whole):
                self._files.rm_file(left)


class _Reader(io.BufferedReader):
    def read1(self, size: int = -1, /) -> bytes:
        """Text is read with this, 8 KiB at a time, and by itself it never fills the buffer."""
        self.peek()
        return super().read1(size)


class Writer:
    def __init__(self, file: fsspec.spec.AbstractBufferedFile, is_local: bool) -> None:
        self._file = file
        self._is_local = is_local
        self.size = 0

    def write(self, content: bytes) -> None:
        self._file.write(content)
        self.size += len(content)

    def finish(self) -> None:
        """Once this returns, a record may refer to the file."""
        if self._is_local:
            self._file.flush()
            os.fsync(self._file.fileno())
        self._file.close()

    def abort(self) -> None:
        if self._is_local:
            with suppress(OSError):  # a full disk fails here as well
                self._file.close()
        elif not self._file.closed:
            self._file.closed = True  # or collecting it would complete the upload
            self._file.discard()
