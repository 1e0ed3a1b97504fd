"""A pool as seen from outside: its workers and its backlog."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec

from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.matching import Abilities
from tokenmill.broker.shards import shard_of
from tokenmill.broker.store import Store
from tokenmill.jobs import Lane, Status


class WorkerReport(msgspec.Struct, frozen=True, kw_only=True):
    """What a worker says about itself, about once a second."""

    id: str
    model: str = ""
    fingerprint: str = ""
    """The exact one, by which release 1 matches jobs to workers."""
    weights: str = ""
    host: str = ""
    pid: int = 0
    device: str = ""
    version: str = ""
    started_at: float = 0.0
    max_batch: int = 0
    kv_cache_tokens: int = 0
    running_jobs: int = 0
    running_sequences: int = 0
    kv_usage: float = 0.0
    generated_tokens: int = 0
    """Since it started."""
    tokens_per_second: float = 0.0
    abilities: Abilities | None = None
    """None from a worker of release 1."""
    is_draining: bool = False
    """It has been told to stop, and is finishing the jobs that need its weights."""
    lease_seconds: float | None = None

    @property
    def max_model_len(self) -> int:
        return self.abilities.max_model_len if self.abilities else self.kv_cache_tokens


class Unserved(msgspec.Struct, frozen=True):
    """Waiting jobs that no live worker can run, as the last sweep found them."""

    lane: Lane
    affinity: str
    jobs: int
    code: str
    message: str
    since_ms: int


@dataclass(frozen=True, slots=True)
class LaneState:
    lane: Lane
    unfinished: int
    """Waiting and running jobs together: the length of the lane's stream."""
    waiting: int
    oldest_waiting_seconds: float
    unserved: int = 0
    """Of the waiting jobs, those that no live worker can run."""
    oldest_served_seconds: float = 0.0
    """The longest wait of the others."""

    def without_unserved(self) -> "LaneState":
        if not self.unserved:
            return self
        # One stays in the count: with no worker left, they would all count and start one again.
        return replace(
            self,
            unfinished=max(self.unfinished - self.unserved, 1),
            waiting=self.waiting - self.unserved,
            oldest_waiting_seconds=self.oldest_served_seconds,
            unserved=0,
        )


@dataclass(frozen=True, slots=True)
class PoolState:
    workers: list[WorkerReport]
    lanes: list[LaneState]
    unserved: list[Unserved] = field(default_factory=list)
    shards: dict[str, list[LaneState]] = field(default_factory=dict)
    """The lanes of each, of which `lanes` is the sum."""
    endings: Counter[Status] = field(default_factory=Counter)
    """All that there have been, wherever the jobs ended."""
    lost_workers: int = 0
    """All that have died or hung, or lost their engines."""

    @property
    def unfinished(self) -> int:
        return sum(lane.unfinished for lane in self.lanes)

    @property
    def backlog(self) -> list[LaneState]:
        """The lanes, less the jobs for which more workers of the same kind would do nothing."""
        return [lane.without_unserved() for lane in self.lanes]


async def read_pool(store: Store, pool: str) -> PoolState:
    """A model's shards together. Every worker is in all of them, so the first names the workers."""
    first = reports, _, _, others, counts = await store.run("read_pool", pool, 0)
    ids = [each.decode() for each in others]
    replies = await asyncio.gather(*(store.run("read_pool", shard, 1) for shard in ids))
    shards, unserved, endings = {}, list[Unserved](), Counter[Status]()
    for shard, reply in zip([pool, *ids], [first, *replies], strict=True):
        endings.update({status: _count_of(status, reply[4]) for status in Status})
        its_lines = [msgspec.json.decode(line, type=Unserved) for line in reply[2]]
        shards[shard] = [_lane_state(its_lines, *lane) for lane in reply[1]]
        unserved += its_lines
    workers = [msgspec.json.decode(report, type=WorkerReport) for report in reports]
    return PoolState(
        sorted(workers, key=lambda worker: worker.started_at),
        [_add_lanes(each) for each in zip(*shards.values(), strict=True)],
        _add_lines(unserved),
        shards,
        +endings,
        _count_of("lost_workers", counts),
    )


def _count_of(event: str, pairs: list[bytes]) -> int:
    return int(dict(zip(pairs[::2], pairs[1::2], strict=True)).get(event.encode(), 0))


def _lane_state(
    lines: list[Unserved], name: bytes, unfinished: int, waiting: int, waited: int, served: int
) -> LaneState:
    lane = Lane(name.decode())
    stuck = min(sum(line.jobs for line in lines if line.lane is lane), waiting)
    return LaneState(lane, unfinished, waiting, waited / 1000, stuck, served / 1000)


def _add_lanes(parts: Sequence[LaneState]) -> LaneState:
    return LaneState(
        parts[0].lane,
        sum(part.unfinished for part in parts),
        sum(part.waiting for part in parts),
        max(part.oldest_waiting_seconds for part in parts),
        sum(part.unserved for part in parts),
        max(part.oldest_served_seconds for part in parts),
    )


def _add_lines(lines: list[Unserved]) -> list[Unserved]:
    """One for each lane and affinity, with the time of the shard that found it first."""
    added: dict[tuple[int, str], Unserved] = {}
    for line in sorted(lines, key=lambda line: line.since_ms):
        name = (line.lane.priority, line.affinity)
        first = added.get(name)
        added[name] = msgspec.structs.replace(first, jobs=first.jobs + line.jobs) if first else line
    return [added[name] for name in sorted(added)]


async def dismiss_worker(store: Store, pool: str, worker_id: str) -> None:
    """At its next heartbeat it leaves, as it would at SIGTERM. Release 1 does not."""
    await store.run("dismiss_worker", pool, worker_id)


async def read_status(store: Store, pool: str, job_id: str) -> Status | None:
    """None for a job that has been deleted."""
    key = pool_key(shard_of(pool, job_id), Kind.JOB, job_id)
    status = await store.command("HGET", key, "status")
    return Status(status.decode()) if status else None
