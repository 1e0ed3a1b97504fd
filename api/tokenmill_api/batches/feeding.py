"""The second stage of a batch: its rows pass through the queues, a window of them at a time.

A round reads the rows that have ended and prepares the next ones. It commits both in one step,
and only then submits the new jobs and deletes the old. So whenever it is cut short, the
checkpoint names every job that may exist, and the next round makes up the rest.
"""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO

import msgspec

from tokenmill.broker.fleet import PoolState
from tokenmill.broker.producer import Producer, Terms
from tokenmill.broker.store import Store, StoreFull
from tokenmill.jobs import Job
from tokenmill_api.batches.rounds import Round, pause_after
from tokenmill_api.batches.rows import Awaited, RowReader, is_stranded, job_id_for, render
from tokenmill_api.batches.scratch import Result, scratch_path, split_row, write_part
from tokenmill_api.files.storage import Storage
from tokenmill_api.jobs.pools import Pool, Pools
from tokenmill_api.jobs.replies import Reply
from tokenmill_api.ledger.agenda import Chore, ChoreLease, LeaseLost
from tokenmill_api.ledger.ledger import Change, Checkpoint, Ledger, Progress, Row
from tokenmill_api.ledger.records import Batch, BatchStatus

_LEAST_WINDOW, _ROWS_PER_PLACE = 1024, 4
# A tenant's batches divide one window between them, down to this.
_LEAST_SHARE = 8
_WINDOW_BYTES = 64 * 2**20
_ROUND_ROWS, _ROUND_BYTES = 256, 4 * 2**20
_SPILL_BYTES = 2**20
_READ_BYTES = 128 * 2**10
# After this long a batch gives its thread to the next one.
_TURN_SECONDS = 2.0
_LONGEST_HELD_PAUSE = 0.25
# A row that nobody collects in this time is simply run again.
_ROW_RETENTION_SECONDS = 24 * 3600


class Feeder:
    def __init__(
        self,
        store: Store,
        storage: Storage,
        pools: Pools,
        terms: Terms,
        window: int | None,
        *,
        is_strict: bool = False,
    ) -> None:
        """`terms` holds the operator's limits. With no `window`, it follows the fleet's size."""
        self._store = store
        self._ledger = Ledger(store)
        self._storage = storage
        self._pools = pools
        self._reader = RowReader(pools, is_strict=is_strict)
        self._terms = terms
        self._window = window

    async def feed(self, turn: ChoreLease) -> float | None:
        """Returns the seconds until the batch needs another turn, if it does."""
        # Reading a pool also tells its model how long a prompt the workers can take.
        states = [await pool.state() for pool in self._pools]
        window = self._window or _window_for(states)
        await self._reader.look_for_models()
        progress = await self._ledger.progress(turn.subject)
        await self._discard(progress.batch, progress.checkpoint.harvested)
        ends_at = time.monotonic() + _TURN_SECONDS
        while (pause := await self._run_round(turn, progress, window)) is not None:
            if pause > _LONGEST_HELD_PAUSE or time.monotonic() > ends_at:
                break
            await asyncio.sleep(pause)
            turn.check()
            progress = await self._ledger.progress(turn.subject)
        return pause

    async def abandon(self, progress: Progress) -> None:
        """Takes a batch's rows out of the queues."""
        checkpoint = progress.checkpoint
        await self._discard(progress.batch, [*checkpoint.window, *checkpoint.harvested])

    async def _run_round(self, turn: ChoreLease, progress: Progress, window: int) -> float | None:
        batch, before, now_ms, sharers = progress
        window = max(window // sharers, min(window, _LEAST_SHARE))
        rows = {row.number: row for row in before.window}
        this = Round(batch, before, now_ms, rows, before.next_row, before.next_offset)
        if not rows and (this.is_stopping or this.next_row == batch.total):
            change = Change(status=BatchStatus.FINALIZING, next_chore=Chore.ASSEMBLE)
            await self._ledger.commit(turn, batch, change)
            return None
        await self._collect(this)
        await self._storage.run(self._work, this, window)
        if this.harvested or this.next_row > before.next_row:
            await self._commit(turn, this)
        with suppress(StoreFull):  # they stay in the window, and harvesting makes room
            await self._submit(this)
        await self._discard(batch, this.harvested)
        if this.new_jobs and not await self._ledger.agenda.renew(turn):
            await self._withdraw(this)
            raise LeaseLost
        return pause_after(this)

    async def _collect(self, this: Round) -> None:
        for pool_id, rows in self._by_pool(this.batch, this.before.window).items():
            if (pool := self._pools.of_shard(pool_id)) is None:
                if not self._reader.awaits(pool_id):  # its model is no longer served
                    this.missing += rows.values()
                continue
            found = await pool.producer.collect(list(rows), _ROUND_BYTES)
            stranded = [each.job.id for each in found.ended if is_stranded(each)]
            await pool.producer.discard(stranded)
            this.ended += [(rows[e.job.id], pool, e) for e in found.ended if not is_stranded(e)]
            this.missing += [rows[job_id] for job_id in (*found.unknown_ids, *stranded)]
            this.has_more |= found.is_partial

    def _work(self, this: Round, window: int) -> None:
        """Blocks."""
        for row, pool, ended in this.ended:
            result = render(this.batch, row.number, pool, ended, this.usage[pool.id])
            this.num_run[pool.id] += result is not None
            this.settle(row, result)
        if this.is_stopping:
            for row in [] if this.has_more else list(this.window.values()):
                this.settle(row, None)
            return
        # Reading storage for every few rows would gain nothing.
        has_room = window - len(this.window) >= max(1, window // 8)
        if this.missing or (has_room and this.next_row < this.batch.total):
            with self._storage.open(this.before.rows_path, _READ_BYTES) as file:
                self._prepare_missing(this, file)
                self._prepare_next(this, file, window)

    def _prepare_missing(self, this: Round, file: BinaryIO) -> None:
        for row in sorted(this.missing, key=lambda row: row.offset):
            file.seek(row.offset)
            prepared = self._reader.prepare(this.batch, row.number, split_row(file.readline())[1])
            if isinstance(prepared, Result):
                this.settle(row, prepared)
            elif isinstance(prepared, Awaited):
                continue
            elif self._pools.of_shard(row.pool) is prepared.pool:
                this.new_jobs.append(_in_shard(prepared, this.batch, row))
            else:  # it names no model, and the only one is now another
                this.harvested.append(row)
                this.window[row.number] = msgspec.structs.replace(row, pool=prepared.pool.id)

    def _prepare_next(self, this: Round, file: BinaryIO, window: int) -> None:
        file.seek(this.next_offset)
        room = _WINDOW_BYTES - sum(row.size for row in this.window.values())
        last_row = this.next_row + max(_ROUND_ROWS, window // 4)
        last_offset = this.next_offset + _ROUND_BYTES
        while this.next_row < this.batch.total and len(this.window) < window and room > 0:
            if this.next_row >= last_row or this.next_offset >= last_offset:
                this.has_more = True
                return
            number, line = this.next_row, file.readline()
            prepared = self._reader.prepare(this.batch, number, split_row(line)[1])
            if isinstance(prepared, Result):
                this.results.append(prepared)
            elif isinstance(prepared, Awaited):
                this.window[number] = Row(number, this.next_offset, len(line), prepared.pool)
                room -= len(line)
            else:
                shards = prepared.pool.served_shards
                row = Row(number, this.next_offset, len(line), shards[number % len(shards)])
                this.window[number] = row
                this.new_jobs.append(_in_shard(prepared, this.batch, row))
                room -= len(line)
            this.next_row += 1
            this.next_offset += len(line)

    async def _commit(self, turn: ChoreLease, this: Round) -> None:
        batch, before = this.batch, this.before
        results = b"".join(result.encode() for result in this.results)
        unspilled_bytes, last_part = before.unspilled_bytes + len(results), before.last_part
        if has_spilled := unspilled_bytes >= _SPILL_BYTES:
            results = await self._ledger.unspilled_results(batch.id) + results
            last_part = scratch_path(batch, "results")
            await self._storage.run(write_part, self._storage, last_part, before.last_part, results)
            results, unspilled_bytes = b"", 0
        checkpoint = Checkpoint(
            rows_path=before.rows_path,
            next_row=this.next_row,
            next_offset=this.next_offset,
            window=list(this.window.values()),
            harvested=this.harvested,
            last_part=last_part,
            unspilled_bytes=unspilled_bytes,
            committed_ms=this.now_ms,
        )
        added = Counter("completed" if result.is_success else "failed" for result in this.results)
        added = sum(this.usage.values(), added)
        fields = {name: getattr(batch, name) + count for name, count in added.items()}
        change = Change(fields=fields, has_spilled=has_spilled, usage=this.figures)
        await self._ledger.commit(turn, batch, change, checkpoint, results)

    async def _submit(self, this: Round) -> None:
        jobs: defaultdict[Pool, list[tuple[Job, Terms]]] = defaultdict(list)
        for reply in this.new_jobs:
            terms = Terms(
                url=reply.url,
                view=reply.view,
                listed=False,
                max_queued=math.ceil(self._terms.max_queued / len(reply.pool.producer.shards)),
                max_attempts=self._terms.max_attempts,
                deadline_seconds=this.batch.expires_at - this.now_ms / 1000,
                retention_seconds=_ROW_RETENTION_SECONDS,
            )
            jobs[reply.pool].append((reply.job, terms))
        for pool, its_jobs in jobs.items():
            await pool.producer.submit_many(its_jobs)

    async def _withdraw(self, this: Round) -> None:
        """A chore that was frozen may have queued rows that its successor is done with."""
        wanted: set[Row] = set()
        with suppress(LeaseLost):  # the batch has ended
            wanted.update((await self._ledger.progress(this.batch.id)).checkpoint.window)
        await self._discard(this.batch, set(this.window.values()) - wanted)

    async def _discard(self, batch: Batch, rows: Iterable[Row]) -> None:
        for pool_id, by_job in self._by_pool(batch, rows).items():
            await Producer(self._store, pool_id).discard(list(by_job))

    @staticmethod
    def _by_pool(batch: Batch, rows: Iterable[Row]) -> dict[str, dict[str, Row]]:
        pools: defaultdict[str, dict[str, Row]] = defaultdict(dict)
        for row in rows:
            pools[row.pool][job_id_for(batch, row.number, row.pool)] = row
        return pools


def _in_shard(prepared: Reply, batch: Batch, row: Row) -> Reply:
    return prepared.with_id(job_id_for(batch, row.number, row.pool))


def _window_for(states: Iterable[PoolState]) -> int:
    places = sum(worker.max_batch for state in states for worker in state.workers)
    return max(_LEAST_WINDOW, _ROWS_PER_PLACE * places)
