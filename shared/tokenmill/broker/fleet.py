"""A pool as seen from outside: its workers and its backlog."""

from dataclasses import dataclass

import msgspec

from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.store import Store
from tokenmill.jobs import Lane, Status


class WorkerReport(msgspec.Struct, frozen=True, kw_only=True):
    """What a worker says about itself, about once a second."""

    id: str
    model: str = ""
    fingerprint: str = ""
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


@dataclass(frozen=True, slots=True)
class LaneState:
    lane: Lane
    unfinished: int
    """Waiting and running jobs together: the length of the lane's stream."""
    waiting: int
    oldest_waiting_seconds: float


@dataclass(frozen=True, slots=True)
class PoolState:
    workers: list[WorkerReport]
    lanes: list[LaneState]


async def read_pool(store: Store, pool: str) -> PoolState:
    reports, lanes = await store.run("read_pool", pool)
    workers = [msgspec.json.decode(report, type=WorkerReport) for report in reports]
    return PoolState(
        sorted(workers, key=lambda worker: worker.started_at),
        [
            LaneState(Lane(lane.decode()), unfinished, waiting, waited_ms / 1000)
            for lane, unfinished, waiting, waited_ms in lanes
        ],
    )


async def read_status(store: Store, pool: str, job_id: str) -> Status | None:
    """None for a job that has been deleted."""
    status = await store.command("HGET", pool_key(pool, Kind.JOB, job_id), "status")
    return Status(status.decode()) if status else None
