"""The records of files and batches. They span pools, and share one slot of their own."""

from typing import Literal, NamedTuple, TypeVar

import msgspec

from tokenmill.broker.idempotency import reserve_job_id
from tokenmill.broker.keys import Kind, ledger_key
from tokenmill.broker.store import Store
from tokenmill.errors import RequestError
from tokenmill_api.jobs.idempotency import refusing_reuse
from tokenmill_api.ledger.agenda import Agenda, Chore, ChoreLease, LeaseLost
from tokenmill_api.ledger.records import RECORD_VERSION, Batch, BatchStatus, NewRecord, Record
from tokenmill_api.ledger.scripts import run_script

R = TypeVar("R", bound=Record)
Order = Literal["asc", "desc"]

# A draft that has not become a file by then was left by a process that died.
_DRAFT_SECONDS = 24 * 3600

_encode = msgspec.json.encode


class Row(msgspec.Struct, frozen=True, array_like=True):
    """A row that is in a queue, or is about to be."""

    number: int
    offset: int
    size: int
    pool: str


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """Each row before `next_row` is either in `window` or has its result committed."""

    version: int = RECORD_VERSION
    rows_path: str
    next_row: int = 0
    next_offset: int = 0
    window: list[Row] = []
    harvested: list[Row] = []
    """Rows whose results were just committed. Their jobs may not be deleted yet."""
    last_part: str = ""
    """The newest file of results, which names the one before it."""
    unspilled_bytes: int = 0
    committed_ms: int = 0


class Change(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    fields: dict[str, str | int] = {}
    status: BatchStatus | None = None
    """A batch that is being cancelled keeps that status until it ends."""
    next_chore: Chore | None = None
    has_spilled: bool = False
    """The results held in Redis so far are now in the checkpoint's last part."""
    files: list[NewRecord] = []
    usage: dict[str, list[int]] = {}
    """For each pool, the figures to add to the tenant's."""


class Progress(NamedTuple):
    batch: Batch
    checkpoint: Checkpoint
    now_ms: int
    sharers: int
    """The tenant's unfinished batches, with this one."""


class KeyReservation(NamedTuple):
    """An idempotency key, with the digest of its request."""

    key: str
    digest: str
    seconds: float


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.agenda = Agenda(store)

    async def add(
        self,
        kind: type[R],
        new: NewRecord,
        claim: KeyReservation | None,
        first_chore: Chore | None = None,
    ) -> R:
        """Returns the earlier record instead, if an equal request had the same key."""
        if claim:
            with refusing_reuse():
                key, digest, seconds = claim
                record_id = await reserve_job_id(self._store, key, digest, new.id, seconds)
            fields = new.fields | {"idempotency_key": key}
            new = msgspec.structs.replace(new, id=record_id, fields=fields)
        chores = [first_chore] if first_chore else []
        return _read(kind, await run_script(self._store, "add_record", _encode(new), *chores))

    async def find(self, kind: type[R], record_id: str, tenant: str) -> R | None:
        """Another tenant's record looks the same as one that does not exist."""
        record = await self.load(kind, record_id) if kind.is_id(record_id) else None
        return record if record and record.tenant == tenant else None

    async def load(self, kind: type[R], record_id: str) -> R | None:
        pairs = await run_script(self._store, "read_record", record_id)
        return _read(kind, pairs) if pairs else None

    async def page(
        self, kind: type[R], listing: str, tenant: str, order: Order, after: str, limit: int
    ) -> list[R]:
        found = await run_script(self._store, "list_records", listing, tenant, order, after, limit)
        return [_read(kind, pairs) for pairs in found]

    async def remove(self, record_id: str) -> None:
        """Its bytes are left to a chore."""
        if key := await run_script(self._store, "remove_record", record_id):
            await self._store.run_on("forget_key", key.decode(), record_id)

    async def note_draft(self, path: str) -> None:
        """Called before `path` is written, which is then deleted unless a record takes it."""
        await self.agenda.add(Chore.DISCARD, path, _DRAFT_SECONDS)

    async def forget_draft(self, path: str) -> None:
        """Called once `path` is deleted."""
        await self._store.command("ZREM", ledger_key(Kind.AGENDA, Chore.DISCARD), path)

    async def cancel(self, batch_id: str) -> Batch | None:
        pairs = await run_script(self._store, "cancel_batch", batch_id)
        return _read(Batch, pairs) if pairs else None

    async def progress(self, batch_id: str) -> Progress:
        """Of a batch that is past validation and has not ended."""
        pairs, checkpoint, now_ms, sharers = await run_script(
            self._store, "read_progress", batch_id
        )
        if checkpoint is None:
            raise LeaseLost
        return Progress(
            _read(Batch, pairs), msgspec.json.decode(checkpoint, type=Checkpoint), now_ms, sharers
        )

    async def unspilled_results(self, batch_id: str) -> bytes:
        return await self._store.command("GET", ledger_key(Kind.RESULTS, batch_id)) or b""

    async def commit(
        self,
        turn: ChoreLease,
        batch: Batch,
        change: Change,
        checkpoint: Checkpoint | None = None,
        results: bytes = b"",
    ) -> None:
        """Raises LeaseLost unless `turn` holds its lease and no chore has changed `batch`."""
        fence = {"chore": turn.chore, "subject": batch.id, "lease": turn.lease, "step": batch.step}
        stored = _encode(checkpoint) if checkpoint else b""
        arguments = (_encode(fence), _encode(change), stored, results)
        if not await run_script(self._store, "commit_batch", *arguments):
            raise LeaseLost


def _read(kind: type[R], pairs: list[bytes]) -> R:
    texts = [each.decode() for each in pairs]
    fields = dict(zip(texts[::2], texts[1::2], strict=True))
    if int(fields["version"]) > RECORD_VERSION:
        raise RequestError(f"{fields['id']} was stored by a newer version.", status=503)
    return msgspec.convert(fields, kind, strict=False)
