"""The first stage of a batch: its file is read through once, before any row runs."""

import sqlite3
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import msgspec

from tokenmill_api.batches.lines import Fault, Line, endpoint_of, read_lines
from tokenmill_api.batches.scratch import encode_row, scratch_path, temporary_database
from tokenmill_api.files.storage import Storage
from tokenmill_api.ledger.agenda import Chore, ChoreLease, LeaseLost
from tokenmill_api.ledger.ledger import Change, Checkpoint, Ledger
from tokenmill_api.ledger.records import Batch, BatchStatus, File

MAX_ROWS = 1_000_000
MAX_FAULTS = 100

_SEEN = "CREATE TABLE seen (custom_id BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID"
_DELETED = Fault("file_not_found", "The input file was deleted or expired before it was read.")
_MISPLACED = Fault(
    "file_not_found",
    "The input file is not in storage. Front ends and chores need the same --files-url, or one "
    "--data-dir between them.",
)


@dataclass(slots=True)
class Survey:
    rows: int = 0
    model: str | None = None
    """The one that every row names."""
    faults: list[Fault] = field(default_factory=list)


class _Named(msgspec.Struct):
    model: Any = None


async def validate(ledger: Ledger, storage: Storage, turn: ChoreLease) -> None:
    batch = await ledger.load(Batch, turn.subject)
    if batch is None:
        raise LeaseLost
    file = await ledger.load(File, batch.input_file_id)
    if file is None:
        return await fail(ledger, turn, batch, [_DELETED])
    rows_path = scratch_path(batch, "rows")
    try:
        survey = await storage.run(_copy, storage, file.path, rows_path, batch.endpoint, turn)
    except FileNotFoundError:
        is_deleted = await ledger.load(File, file.id) is None
        survey = Survey(faults=[_DELETED if is_deleted else _MISPLACED])
    except OSError as error:
        if batch.status is not BatchStatus.CANCELLING and time.time() < batch.expires_at:
            raise  # and the chore is tried again
        cause = error.strerror or type(error).__name__
        survey = Survey(faults=[Fault("storage_failed", f"The file storage failed: {cause}.")])
    if survey.faults:
        return await fail(ledger, turn, batch, survey.faults)
    fields: dict[str, str | int] = {"model": survey.model} if survey.model else {}
    change = Change(
        fields=fields | {"total": survey.rows},
        status=BatchStatus.IN_PROGRESS,
        next_chore=Chore.FEED,
    )
    return await ledger.commit(turn, batch, change, Checkpoint(rows_path=rows_path))


async def fail(ledger: Ledger, turn: ChoreLease, batch: Batch, faults: list[Fault]) -> None:
    errors = msgspec.json.encode(faults).decode()
    change = Change(fields={"errors_json": errors}, status=BatchStatus.FAILED)
    await ledger.commit(turn, batch, change)


def survey_file(
    file: BinaryIO, endpoint: str, keep: Callable[[Line], None], max_rows: int = MAX_ROWS
) -> Survey:
    """Passes each good line to `keep`."""
    survey = Survey()
    with temporary_database(_SEEN) as seen:
        for line in read_lines(file):
            if isinstance(line, Fault):
                survey.faults.append(line)
            elif survey.rows == max_rows:
                message = f"The file has more than {max_rows:,} rows."
                survey.faults.append(Fault("too_many_rows", message, line.number))
                break
            elif fault := _check_url(line, endpoint) or _check_unique(line, seen):
                survey.faults.append(fault)
            else:
                keep(line)
                _count(survey, line)
            if len(survey.faults) == MAX_FAULTS:
                break
    if not (survey.rows or survey.faults):
        survey.faults.append(Fault("empty_file", "The file has no rows."))
    return survey


def _copy(storage: Storage, source: str, target: str, endpoint: str, turn: ChoreLease) -> Survey:
    with storage.open(source) as file, storage.writing(target) as rows:

        def keep(line: Line) -> None:
            turn.check()
            rows.write(encode_row(line.custom_id, line.body))

        return survey_file(file, endpoint, keep)


def _count(survey: Survey, line: Line) -> None:
    if survey.rows == 0:
        survey.model = _model_of(line)
    elif survey.model and survey.model != _model_of(line):
        survey.model = None
    survey.rows += 1


def _model_of(line: Line) -> str | None:
    try:
        model = msgspec.json.decode(line.body, type=_Named).model
    except (ValueError, RecursionError):
        return None
    return model[:256] if isinstance(model, str) else None


def _check_url(line: Line, endpoint: str) -> Fault | None:
    if line.url is None or line.url == endpoint or endpoint_of(line.url) == endpoint:
        return None
    message = f"Line {line.number} has the 'url' {line.url[:100]!r}, in a batch for {endpoint}."
    return Fault("mismatched_endpoint", message, line.number, "url")


def _check_unique(line: Line, seen: sqlite3.Connection) -> Fault | None:
    custom_id = line.custom_id.encode()
    if seen.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (custom_id, line.number)).rowcount:
        return None
    [first] = seen.execute("SELECT line FROM seen WHERE custom_id = ?", (custom_id,)).fetchone()
    message = (
        f"Line {line.number} repeats the 'custom_id' {line.custom_id[:100]!r} of line {first}."
    )
    return Fault("duplicate_custom_id", message, line.number, "custom_id")
