"""Files and batches as they are stored, and as the API shows them. Times are in seconds."""

import re
import secrets
import time
from enum import StrEnum
from typing import Any, ClassVar

import msgspec

RECORD_VERSION = 1


class BatchStatus(StrEnum):
    VALIDATING = "validating"
    """Its file is being read through, or waits for that."""
    IN_PROGRESS = "in_progress"
    """Its rows are passing through the queues."""
    FINALIZING = "finalizing"
    """No row is left in the queues, and its files are being written."""
    CANCELLING = "cancelling"
    """It goes through the stages that are left, but runs no more rows."""
    COMPLETED = "completed"
    """Every row has a result or an error of its own."""
    FAILED = "failed"
    """Its file could not be read."""
    EXPIRED = "expired"
    """Its completion window ended before its last row did."""
    CANCELLED = "cancelled"
    """Its owner stopped it."""


class Record(msgspec.Struct, frozen=True, kw_only=True):
    id_prefix: ClassVar[str]

    id: str
    version: int
    tenant: str
    path: str
    """Its file or folder in storage, which goes when the record does."""
    created_at: int
    removed_at: int | None = None

    @classmethod
    def new_id(cls) -> str:
        """Unguessable, and sorts by time."""
        return f"{cls.id_prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(12)}"

    @classmethod
    def is_id(cls, text: str) -> bool:
        """Other text never becomes part of a key."""
        return re.fullmatch(f"{cls.id_prefix}[0-9a-f]{{38}}", text) is not None

    def describe(self) -> dict[str, Any]:
        raise NotImplementedError


class File(Record, frozen=True, kw_only=True):
    id_prefix = "file-"

    filename: str
    purpose: str
    size: int

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": "file",
            "bytes": self.size,
            "created_at": self.created_at,
            "expires_at": self.removed_at,
            "filename": self.filename,
            "purpose": self.purpose,
            "status": "processed",
            "status_details": None,
        }


class Batch(Record, frozen=True, kw_only=True):
    id_prefix = "batch_"

    endpoint: str
    input_file_id: str
    completion_window: str
    window_seconds: int
    output_seconds: int
    """How long its output and error files are kept."""
    retention_seconds: int
    metadata_json: str
    status: BatchStatus
    step: int
    """How many times a chore has changed it."""
    model: str | None = None
    errors_json: str = "null"
    output_file_id: str | None = None
    error_file_id: str | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None

    @property
    def expires_at(self) -> int:
        return self.created_at + self.window_seconds

    def describe(self) -> dict[str, Any]:
        errors = msgspec.json.decode(self.errors_json)
        times = [f"{status}_at" for status in BatchStatus if status is not BatchStatus.VALIDATING]
        return {
            "id": self.id,
            "object": "batch",
            "endpoint": self.endpoint,
            "model": self.model,
            "status": self.status,
            "errors": errors and {"object": "list", "data": errors},
            "input_file_id": self.input_file_id,
            "output_file_id": self.output_file_id,
            "error_file_id": self.error_file_id,
            "completion_window": self.completion_window,
            **{name: getattr(self, name) for name in ("created_at", "expires_at", *times)},
            "request_counts": {
                "total": self.total,
                "completed": self.completed,
                "failed": self.failed,
            },
            "usage": {
                "input_tokens": self.input_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": self.input_tokens + self.output_tokens,
            },
            "metadata": msgspec.json.decode(self.metadata_json),
        }


class NewRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A record on its way to the store, which adds its times."""

    id: str
    fields: dict[str, str | int]
    listings: list[str]
    lifetime_seconds: int | None = None


def file_listing(purpose: str | None = None) -> str:
    return f"files.{purpose}" if purpose else "files"


BATCH_LISTING = "batches"


def new_file(
    *, tenant: str, path: str, filename: str, purpose: str, size: int, lifetime_seconds: int | None
) -> NewRecord:
    return NewRecord(
        id=File.new_id(),
        fields={
            "version": RECORD_VERSION,
            "tenant": tenant,
            "path": path,
            "filename": filename,
            "purpose": purpose,
            "size": size,
        },
        listings=[file_listing(), file_listing(purpose)],
        lifetime_seconds=lifetime_seconds,
    )
