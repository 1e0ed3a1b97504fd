"""A pool as seen from outside: its workers and its backlog."""

from dataclasses import dataclass, field, replace

import msgspec

from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.matching import Abilities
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

    @property
    def backlog(self) -> list[LaneState]:
        """The lanes, less the jobs for which more workers of the same kind would do nothing."""
        return [lane.without_unserved() for lane in self.lanes]


async def read_pool(store: Store, pool: str) -> PoolState:
    reports, lanes, lines = await store.run("read_pool", pool)
    workers = [msgspec.json.decode(report, type=WorkerReport) for report in reports]
    unserved = [msgspec.json.decode(line, type=Unserved) for line in lines]
    states = []
    for name, unfinished, waiting, waited_ms, served_ms in lanes:
        lane = Lane(name.decode())
        stuck = min(sum(line.jobs for line in unserved if line.lane is lane), waiting)
        states.append(
            LaneState(lane, unfinished, waiting, waited_ms / 1000, stuck, served_ms / 1000)
        )
    return PoolState(
        sorted(workers, key=lambda worker: worker.started_at),
        states,
        sorted(unserved, key=lambda line: (line.lane.priority, line.affinity)),
    )


async def read_status(store: Store, pool: str, job_id: str) -> Status | None:
    """None for a job that has been deleted."""
    status = await store.command("HGET", pool_key(pool, Kind.JOB, job_id), "status")
    return Status(status.decode()) if status else None
