"""Whose key this is, and what its tenant has used."""

from datetime import date
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tokenmill.broker.roster import read_offers
from tokenmill.broker.usage import read_usage
from tokenmill_api.http.context import follower_of, front_end, is_admin, tenant_of
from tokenmill_api.http.streaming import json_response

router = APIRouter(prefix="/v1", tags=["tenant"])

Since = Annotated[date | None, Query(description="The first day, in UTC.")]
Until = Annotated[date | None, Query(description="The last day, in UTC.")]


@router.get("/key")
async def get_key(request: Request) -> Response:
    """The tenant of the request's key, whether it is an admin's, and whether a key is needed."""
    body = {"object": "key", "tenant": tenant_of(request), "admin": is_admin(request)}
    return json_response(body | {"required": follower_of(request).keys.are_required})


@router.get("/usage")
async def list_usage(
    request: Request, since: Since = None, until: Until = None, model: str | None = None
) -> Response:
    """The tenant's own, by day and model, oldest first."""
    return await usage_response(request, tenant_of(request), since, until, model)


async def usage_response(
    request: Request, tenant: str | None, since: date | None, until: date | None, model: str | None
) -> Response:
    parts = front_end(request)
    names = {pool: offer.name for pool, offer in (await read_offers(parts.store)).items()}
    names |= {pool.id: pool.model.card.name for pool in parts.pools}
    rows = [
        row
        for row in await read_usage(parts.store, names, tenant)
        if (since or date.min) <= row.day <= (until or date.max) and model in (None, row.model)
    ]
    return json_response({"object": "list", "data": rows})
