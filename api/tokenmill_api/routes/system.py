"""What the server has and how it is doing."""

import asyncio
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from tokenmill import __version__
from tokenmill.broker.keys import Kind, pool_key
from tokenmill.broker.store import StoreUnavailable
from tokenmill.scaling import wanted_workers
from tokenmill_api.http.context import front_end
from tokenmill_api.http.streaming import json_response
from tokenmill_api.jobs.pools import Pool

router = APIRouter(tags=["system"])

_STORE_SECONDS = 1


@router.get("/health")
async def health() -> Response:
    """200 while the process runs, with or without a store or a worker."""
    return json_response({"status": "ok"})


@router.get("/ready")
async def ready(request: Request) -> Response:
    """200 while the store takes writes, or is only full. No worker is needed: jobs bring one."""
    await front_end(request).store.check_writable()
    return json_response({"status": "ready"})


@router.get("/version")
async def version() -> Response:
    return json_response({"version": __version__})


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """Of several, the one that answers a request without a `model` has `is_default`."""
    pools = front_end(request).pools
    models = await asyncio.gather(*map(_describe, pools.served))
    for model in models if len(models) > 1 else ():
        if model["id"] == pools.default:
            model["is_default"] = True
    return json_response({"object": "list", "data": models})


@router.get("/v1/models/{model:path}")
async def get_model(request: Request, model: str) -> Response:
    return json_response(await _describe(front_end(request).pools.named(model)))


@router.get("/v1/fleet")
async def get_fleet(request: Request) -> Response:
    """The live workers, the backlog of each shard and lane, and the workers that it calls for."""
    workers, queues, models, unserved = [], [], [], []
    for pool in front_end(request).pools:
        state = await pool.state()
        workers += state.workers
        models.append(
            {
                "model": pool.model.card.name,
                "live_workers": len(state.workers),
                "wanted_workers": wanted_workers(state),
            }
        )
        queues += [
            {
                "model": pool.model.card.name,
                "shard": number,
                "lane": lane.lane,
                "stream": pool_key(shard, Kind.QUEUE, lane.lane),
                "unfinished": lane.unfinished,
                "waiting": lane.waiting,
                "oldest_waiting_seconds": lane.oldest_waiting_seconds,
            }
            for number, (shard, lanes) in enumerate(state.shards.items())
            for lane in lanes
        ]
        unserved += [
            {
                "model": pool.model.card.name,
                "lane": line.lane,
                "jobs": line.jobs,
                "code": line.code,
                "message": line.message,
                "since": line.since_ms / 1000,
            }
            for line in state.unserved
        ]
    return json_response(
        {"workers": workers, "queues": queues, "models": models, "unserved": unserved}
    )


async def _describe(pool: Pool) -> dict[str, Any]:
    with suppress(StoreUnavailable, TimeoutError):  # the last known context will do
        await asyncio.wait_for(pool.state(), _STORE_SECONDS)
    card = pool.model.card
    return {
        "id": card.name,
        "object": "model",
        "created": int((card.folder / "config.json").stat().st_mtime),
        "owned_by": "tokenmill",
        "max_model_len": pool.model.fleet_context.length,
        **({"task": card.task} if card.pooler else {}),
    }
