"""The admin key that `serve` keeps in its data directory, and its record of where it listens."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

KEY_FILE = "admin.key"

_RECORD_VERSION = 1
_RECORD_PREFIX, _RECORD_SUFFIX = "serve-", ".json"
_KEY_BYTES = 32


class ServeRecord(msgspec.Struct, frozen=True):
    url: str
    keeps_key: bool
    """False for a `serve` that was given its admin keys. A key file is then an earlier one's."""
    version: int = _RECORD_VERSION


def keep_key(data_dir: Path) -> Path:
    """Makes the key unless there is one, and returns its file, which only the owner can read."""
    path = data_dir / KEY_FILE
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
        os.fchmod(file.fileno(), 0o600)  # a copy of the directory may have lost its modes
        fcntl.flock(file, fcntl.LOCK_EX)
        if not file.read().strip():
            file.write(f"tm-admin-{secrets.token_hex(_KEY_BYTES)}\n".encode())
            file.flush()
            os.fsync(file.fileno())
    return path


def read_key(data_dir: Path) -> str:
    return (data_dir / KEY_FILE).read_text("utf-8-sig", "replace").strip()


@contextmanager
def recording(data_dir: Path, record: ServeRecord) -> Iterator[None]:
    """A record counts only while it is locked: after a kill, anyone may listen at its URL.

    Each `serve` has its own, since those with a --redis-url can share a data directory.
    """
    for path, _, is_held in _read_records(data_dir):
        if not is_held:
            path.unlink(missing_ok=True)
    with tempfile.NamedTemporaryFile(
        dir=data_dir, prefix=_RECORD_PREFIX, suffix=_RECORD_SUFFIX, delete=False
    ) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(msgspec.json.encode(record))
            file.flush()
            yield
        finally:
            Path(file.name).unlink(missing_ok=True)


def running_servers(data_dir: Path) -> set[ServeRecord]:
    return {record for _, record, is_held in _read_records(data_dir) if is_held}


def _read_records(data_dir: Path) -> Iterator[tuple[Path, ServeRecord, bool]]:
    """Without those of other users, and those that are still being written."""
    for path in data_dir.glob(f"{_RECORD_PREFIX}*{_RECORD_SUFFIX}"):
        with suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
            record = msgspec.json.decode(file.read(), type=ServeRecord)
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield path, record, True
            else:
                yield path, record, False
