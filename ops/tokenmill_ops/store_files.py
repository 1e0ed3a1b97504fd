"""The embedded store's files, after a crash or on a full disk."""

import logging
import os
import re
import shlex
import tempfile
from pathlib import Path

logger = logging.getLogger(__name__)

_LOGS = "appendonlydir"
_TRIAL_BYTES = 256 * 1024
_BLOCK_BYTES = 2**20
_WRITE_FAILED = re.compile(r"(Error writing|Short write while writing) to the AOF file.*")


def cut_trailing_zeros(folder: Path) -> None:
    """A power cut can leave zeros where a write was under way, and no server loads those.

    Every write is synced before it is answered, so they stand for none that was accepted. The
    server itself drops a command that is left incomplete.
    """
    logs = (folder / _LOGS).glob("appendonly.aof.[0-9]*.incr.aof")
    path = max(logs, key=lambda path: int(path.name.split(".")[2]), default=None)
    if path is None:
        return
    with path.open("r+b") as file:
        size = end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(0, end - _BLOCK_BYTES))
            end = start + len(file.read(end - start).rstrip(b"\0"))
            if end > start:
                break
        if end < size:
            file.truncate(end)
            message = "%s ended in %d zero bytes, as after a power cut; they have been removed"
            logger.warning(message, path, size - end)


def try_writing(folder: Path) -> None:
    """Raises the OSError that the server would meet."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        left = os.urandom(_TRIAL_BYTES)  # a file system may compress zeros to nothing
        while left:
            left = left[file.write(left) :]
        os.fsync(file.fileno())


def explain_exit(server: Path, folder: Path, log: str) -> str | None:
    if fault := _disk_fault(folder, log):
        return (
            f"it cannot write to {folder}: {fault}. It keeps all that it has accepted, and goes on "
            "once that disk has space and works"
        )
    if "check-aof" in log:
        # The server is also that tool, when it is run under the tool's name.
        manifest = folder / _LOGS / "appendonly.aof.manifest"
        repair = shlex.join(["exec", "-a", "redis-check-aof", str(server), "--fix", str(manifest)])
        return (
            f"its append-only file is damaged. Stop `tokenmill serve` and copy {folder}. Then this "
            f"drops all from the damage on: bash -c {shlex.quote(repair)}"
        )
    return None


def _disk_fault(folder: Path, log: str) -> str | None:
    """The server's log is on the same disk, so it may say nothing."""
    try:
        try_writing(folder)
    except OSError as error:
        return error.strerror
    if match := _WRITE_FAILED.search(log):  # and the server has taken that write back since
        return "too little space for a write" if match[1].startswith("Short") else match[0]
    return None
