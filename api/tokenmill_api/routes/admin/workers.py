"""Retires a worker from anywhere."""

import logging

from fastapi import APIRouter, Request, Response

from tokenmill.broker.fleet import dismiss_worker
from tokenmill.errors import RequestError
from tokenmill_api.http.auth import ADMIN_PREFIX
from tokenmill_api.http.context import front_end
from tokenmill_api.http.streaming import json_response

logger = logging.getLogger(__name__)

router = APIRouter(prefix=f"{ADMIN_PREFIX}/workers")


@router.post("/{worker_id}/drain", status_code=202)
async def drain_worker(request: Request, worker_id: str) -> Response:
    """Within a second it hands its jobs on and exits, as at SIGTERM. /v1/fleet has the ids."""
    parts = front_end(request)
    for pool in parts.pools:
        for worker in (await pool.state()).workers:
            if worker.id != worker_id:
                continue
            if worker.abilities is None:
                message = "This worker is of release 1, which leaves only at a SIGTERM."
                raise RequestError(message, status=409, code="worker_too_old")
            await dismiss_worker(parts.store, pool.id, worker.id)
            logger.info("an admin has asked the worker %s to leave", worker.id)
            body = {"id": worker.id, "object": "worker", "model": pool.model.card.name}
            return json_response(body | {"status": "draining"}, status=202)
    message = f"There is no live worker {worker_id[:200]!r}."
    raise RequestError(message, status=404, code="worker_not_found")
