"""A file's bytes on their way in and out. Neither way holds more than a few pieces in memory."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

from tokenmill.broker.store import StoreFull, StoreUnavailable
from tokenmill.errors import RequestError
from tokenmill_api.files.multipart import Form
from tokenmill_api.files.storage import READ_BYTES, Storage, new_file_path
from tokenmill_api.ledger.ledger import Ledger
from tokenmill_api.ledger.records import File

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Draft:
    path: str
    size: int = 0
    is_taken: bool = False
    """A record refers to it."""


class Files:
    def __init__(self, ledger: Ledger, storage: Storage) -> None:
        self._ledger = ledger
        self._storage = storage

    @asynccontextmanager
    async def draft(self) -> AsyncIterator[Draft]:
        """A path that is deleted unless a record takes it: here, or by a chore after a crash."""
        draft = Draft(new_file_path())
        await self._ledger.note_draft(draft.path)
        try:
            yield draft
        except StoreUnavailable:
            draft.is_taken = True  # it may be, and otherwise the chore is still on the agenda
            raise
        finally:
            if not draft.is_taken:
                await self._discard(draft.path)

    async def receive(self, draft: Draft, form: Form, chunks: AsyncIterator[bytes]) -> None:
        run = self._storage.run
        with self._reporting_faults():
            writer = await run(self._storage.create, draft.path)
        try:
            async for chunk in chunks:
                with self._reporting_faults():
                    await run(lambda chunk: writer.write(form.feed(chunk)), chunk)
            form.finish()
            with self._reporting_faults():
                await run(writer.finish)
        except BaseException:
            with suppress(Exception):
                await run(writer.abort)
            raise
        draft.size = writer.size

    async def read(self, file: File) -> AsyncIterator[bytes]:
        """Opens the file now, so that a fault can still be a status."""
        with self._reporting_faults():
            return self._pieces(await self._storage.run(self._storage.open, file.path))

    async def delete(self, file: File) -> None:
        """The bytes go first, so that a file which storage will not delete stays whole."""
        with self._reporting_faults():
            await self._storage.run(self._storage.remove, file.path)
        await self._ledger.remove(file.id)
        with suppress(StoreUnavailable):
            await self._ledger.forget_draft(file.path)

    async def _pieces(self, content: BinaryIO) -> AsyncIterator[bytes]:
        with content:
            while piece := await self._storage.run(content.read, READ_BYTES):
                yield piece

    async def _discard(self, path: str) -> None:
        """If this fails, the agenda still has the path."""
        with suppress(RequestError, StoreUnavailable, StoreFull):
            with self._reporting_faults():
                await self._storage.run(self._storage.remove, path)
            await self._ledger.forget_draft(path)

    @contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except RequestError:
            raise
        except Exception as error:  # each backend has its own
            logger.error("the storage at %s failed: %r", self._storage.public_url, error)
            message = "The file storage failed. The cause is in the server's log."
            raise RequestError(message, status=503, code="storage_failed", retry_after=5) from None
