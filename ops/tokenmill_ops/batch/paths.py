"""The output and the files beside it. None is ever left half written."""

import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tokenmill.errors import StartupError


def errors_path(target: Path) -> Path:
    return target.with_name(f"{target.stem}.errors{target.suffix}")


def bookmark_path(target: Path) -> Path:
    return _beside(target, ".batch")


def unused_path(target: Path) -> Path:
    return _beside(target, ".unused")


def check_paths(source: Path, target: Path) -> None:
    """Now, and not after a night's work."""
    if not source.is_file():
        raise StartupError(f"{source} is not a file")
    if not target.parent.is_dir():
        raise StartupError(f"the output's folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise StartupError(f"the output {target} must be an ordinary file")
    kept = [target, errors_path(target), bookmark_path(target), unused_path(target)]
    for written in (*kept, *(_beside(each, ".tmp") for each in kept), _beside(target, ".lock")):
        if written.exists() and written.samefile(source):
            raise StartupError(f"the results would overwrite {source}: choose another output")


@contextmanager
def replacing(path: Path, encoding: str | None = None) -> Iterator[IO[Any]]:
    """A draft that takes the place of `path` once it is whole. Binary without an `encoding`."""
    draft = _beside(path, ".tmp")
    try:
        with (
            draft.open("w", encoding=encoding, newline="") if encoding else draft.open("wb") as file
        ):
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def backup_path(path: Path) -> Path:
    """A name that is free."""
    names = (path.with_name(f"{path.stem}.old-{n}{path.suffix}") for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def locked(target: Path) -> Iterator[None]:
    """Two runs on one output would both pay for its missing rows."""
    path = _beside(target, ".lock")
    with path.open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(lock.fileno()), path.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise StartupError(f"another `tokenmill batch` is writing {target}")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _beside(target: Path, suffix: str) -> Path:
    return target.with_name(target.name + suffix)
