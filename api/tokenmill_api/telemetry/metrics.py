"""GET /metrics: this front end's traffic, and every pool as the store has it at the scrape."""

import asyncio
from collections.abc import Awaitable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenmill.broker.fleet import PoolState
from tokenmill.broker.primaries import Memory
from tokenmill.broker.store import Store, StoreUnavailable
from tokenmill.jobs import Status
from tokenmill.scaling import wanted_workers
from tokenmill_api.http.context import front_end

T = TypeVar("T")

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Well inside a scrape's timeout, so that a hung store does not look like a dead front end.
_STORE_SECONDS = 2

# Each metric's field of LaneState, and its help text.
_LANE_GAUGES = {
    "queue_unfinished_jobs": ("unfinished", "Jobs that wait or run."),
    "queue_waiting_jobs": ("waiting", "Jobs that no worker holds."),
    "queue_oldest_waiting_seconds": ("oldest_waiting_seconds", "The longest current wait."),
}


def metrics_router(registry: CollectorRegistry) -> APIRouter:
    router = APIRouter()

    @router.get("/metrics", include_in_schema=False)
    async def metrics(request: Request) -> Response:
        pools = list(front_end(request).pools)
        store = front_end(request).store
        is_writable, memory, states = await asyncio.gather(
            _in_time(_is_writable(store)),
            _read_memory(store),
            asyncio.gather(*(_in_time(pool.state()) for pool in pools)),
        )
        names = [pool.model.card.name for pool in pools]
        scrape = _Scrape(registry, dict(zip(names, states, strict=True)), memory, bool(is_writable))
        return Response(generate_latest(scrape), media_type=_CONTENT_TYPE)

    return router


async def _in_time(reading: Awaitable[T]) -> T | None:
    try:
        async with asyncio.timeout(_STORE_SECONDS):
            return await reading
    except (StoreUnavailable, TimeoutError):
        return None


async def _is_writable(store: Store) -> bool:
    await store.check_writable()
    return True


async def _read_memory(store: Store) -> dict[str, Memory]:
    """Of each primary that answers."""
    primaries = await _in_time(store.primaries()) or []
    readings = await asyncio.gather(*(_in_time(primary.memory()) for primary in primaries))
    return {
        primary.node or "primary": memory
        for primary, memory in zip(primaries, readings, strict=True)
        if memory
    }


@dataclass(frozen=True)
class _Scrape(Collector):
    """A pool that could not be read has no gauges, since a zero would say that it is empty."""

    registry: CollectorRegistry
    states: Mapping[str, PoolState | None]
    memory: Mapping[str, Memory]
    is_writable: bool

    def collect(self) -> Iterator[Metric]:
        yield from self.registry.collect()
        is_up = self.is_writable and all(self.states.values())
        yield GaugeMetricFamily("tokenmill_store_up", "1 if the store takes writes.", is_up)
        yield from _memory_gauges(self.memory)
        known = {model: state for model, state in self.states.items() if state}
        yield from _worker_gauges(known)
        yield from _lane_gauges(known)
        yield from _counters(known)


def _memory_gauges(memory: Mapping[str, Memory]) -> list[Metric]:
    used = GaugeMetricFamily(
        "tokenmill_store_memory_used_bytes", "What counts against maxmemory.", labels=["node"]
    )
    limit = GaugeMetricFamily(
        "tokenmill_store_memory_limit_bytes", "maxmemory, or 0 for none.", labels=["node"]
    )
    for node, reading in memory.items():
        used.add_metric([node], reading.used_bytes)
        limit.add_metric([node], reading.limit_bytes)
    return [used, limit]


def _worker_gauges(states: Mapping[str, PoolState]) -> list[Metric]:
    labels = ["model_name"]
    live = GaugeMetricFamily("tokenmill_workers_live", "Workers within their lease.", labels=labels)
    wanted = GaugeMetricFamily(
        "tokenmill_workers_wanted", "Workers that the backlog would fill.", labels=labels
    )
    for model, state in states.items():
        live.add_metric([model], len(state.workers))
        wanted.add_metric([model], wanted_workers(state))
    return [live, wanted]


def _counters(states: Mapping[str, PoolState]) -> list[Metric]:
    """The store keeps these, so they start at zero and outlast every process."""
    ended = CounterMetricFamily(
        "tokenmill_jobs_ended", "Endings, on a worker or not.", labels=["model_name", "status"]
    )
    lost = CounterMetricFamily(
        "tokenmill_workers_lost",
        "Workers that died, hung or lost an engine.",
        labels=["model_name"],
    )
    for model, state in states.items():
        lost.add_metric([model], state.lost_workers)
        for status in (status for status in Status if status.is_final):
            ended.add_metric([model, status.value], state.endings[status])
    return [ended, lost]


def _lane_gauges(states: Mapping[str, PoolState]) -> Iterator[Metric]:
    for name, (field, description) in _LANE_GAUGES.items():
        family = GaugeMetricFamily(f"tokenmill_{name}", description, labels=["model_name", "lane"])
        for model, state in states.items():
            for lane in state.lanes:
                family.add_metric([model, lane.lane.value], getattr(lane, field))
        yield family
