"""The last stage of a batch: one line for each row, in the order of its file."""

import sqlite3
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from tokenmill_api.batches.scratch import read_results, split_row, temporary_database
from tokenmill_api.files.storage import Storage, new_file_path
from tokenmill_api.ledger.agenda import ChoreLease, LeaseLost
from tokenmill_api.ledger.ledger import Change, Checkpoint, Ledger
from tokenmill_api.ledger.records import Batch, BatchStatus, NewRecord, new_file

_RESULTS = "CREATE TABLE results (row INTEGER PRIMARY KEY, is_success INTEGER, fields BLOB)"
_NOT_RUN = {
    BatchStatus.CANCELLED: "The batch was cancelled before this request had finished.",
    BatchStatus.EXPIRED: "The batch's completion window ended before this request had finished.",
}


async def assemble(ledger: Ledger, storage: Storage, turn: ChoreLease) -> None:
    batch, checkpoint, *_ = await ledger.progress(turn.subject)
    unspilled = await ledger.unspilled_results(batch.id)
    paths = {"output": new_file_path(), "error": new_file_path()}
    unused = set(paths.values())
    for path in unused:
        await ledger.note_draft(path)
    try:
        sizes = await storage.run(_write, storage, turn, batch, checkpoint, unspilled, paths)
        files = {
            name: _record(batch, name, paths[name], size) for name, size in sizes.items() if size
        }
        ids = {f"{name}_file_id": file.id for name, file in files.items()}
        change = Change(
            fields={"failed": batch.total - batch.completed, **ids},
            status=_ending(batch),
            files=list(files.values()),
        )
        # A commit whose reply is lost may have taken effect, and then the files must stay.
        unused -= {paths[name] for name in files}
        await ledger.commit(turn, batch, change)
    except LeaseLost:
        unused = set(paths.values())
        raise
    finally:
        for path in unused:
            with suppress(OSError):  # the agenda still has the path
                await storage.run(storage.remove, path)
                await ledger.forget_draft(path)


def _ending(batch: Batch) -> BatchStatus:
    if batch.status is BatchStatus.CANCELLING:
        return BatchStatus.CANCELLED
    is_whole = batch.completed + batch.failed == batch.total
    return BatchStatus.COMPLETED if is_whole else BatchStatus.EXPIRED


def _record(batch: Batch, name: str, path: str, size: int) -> NewRecord:
    return new_file(
        tenant=batch.tenant,
        path=path,
        filename=f"{batch.id}_{name}.jsonl",
        purpose="batch_output",
        size=size,
        lifetime_seconds=batch.output_seconds,
    )


def _write(
    storage: Storage,
    turn: ChoreLease,
    batch: Batch,
    checkpoint: Checkpoint,
    unspilled: bytes,
    paths: dict[str, str],
) -> dict[str, int]:
    """Blocks. Returns the size of each file."""
    with temporary_database(_RESULTS) as results:
        for result in read_results(storage, checkpoint.last_part, unspilled):
            turn.check()
            results.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?)", result)
        with (
            storage.open(checkpoint.rows_path) as rows,
            storage.writing(paths["output"]) as output,
            storage.writing(paths["error"]) as errors,
        ):
            for is_success, line in _lines(batch, rows, results):
                turn.check()
                (output if is_success else errors).write(line)
    return {"output": output.size, "error": errors.size}


def _lines(
    batch: Batch, rows: Iterator[bytes], results: sqlite3.Connection
) -> Iterator[tuple[bool, bytes]]:
    """Each row of the file gives one line, which is why no custom_id is lost or repeated."""
    ending = _ending(batch)
    error = {"code": f"batch_{ending}", "message": _NOT_RUN.get(ending)}
    not_run = (False, msgspec.json.encode({"response": None, "error": error}))
    # Ids sort by row, so that a client can merge the two files.
    prefix = f"batch_req_{batch.id.removeprefix(Batch.id_prefix)}".encode()
    for number, row in enumerate(rows):
        found = results.execute("SELECT is_success, fields FROM results WHERE row = ?", (number,))
        is_success, fields = found.fetchone() or not_run
        head = b'{"id":"%b%06x","custom_id":%b' % (prefix, number, split_row(row)[0])
        yield is_success, b"%b,%b\n" % (head, fields[1:])
