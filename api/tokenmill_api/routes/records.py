"""What the routes of files and batches share."""

from typing import TypeVar

from fastapi import Request, Response

from tokenmill.errors import RequestError
from tokenmill_api.http.context import front_end, tenant_of
from tokenmill_api.http.streaming import json_response
from tokenmill_api.jobs.idempotency import digest_of, stored_key
from tokenmill_api.ledger.ledger import KeyReservation, Order
from tokenmill_api.ledger.records import Record

R = TypeVar("R", bound=Record)

MAX_LIFETIME_SECONDS = 30 * 24 * 3600


async def find_record(
    request: Request, kind: type[R], record_id: str, param: str | None = None
) -> R:
    record = await front_end(request).ledger.find(kind, record_id, tenant_of(request))
    if record is None:
        noun = kind.__name__.lower()
        message = f"There is no {noun} {record_id[:100]!r}. It may have expired."
        raise RequestError(message, param=param, status=404, code=f"{noun}_not_found")
    return record


async def list_records(
    request: Request, kind: type[Record], listing: str, order: Order, after: str | None, limit: int
) -> Response:
    if after and not kind.is_id(after):
        raise RequestError(f"'after' is not a {kind.__name__.lower()} id.", param="after")
    ledger, tenant = front_end(request).ledger, tenant_of(request)
    found = await ledger.page(kind, listing, tenant, order, after or "", limit + 1)
    page = found[:limit]
    return json_response(
        {
            "object": "list",
            "data": [record.describe() for record in page],
            "first_id": page[0].id if page else None,
            "last_id": page[-1].id if page else None,
            "has_more": len(found) > limit,
        }
    )


def reservation_for(
    request: Request, idempotency_key: str | None, body: object
) -> KeyReservation | None:
    if idempotency_key is None:
        return None
    key = stored_key(tenant_of(request), idempotency_key)
    digest = digest_of(request.scope["path"], body)
    return KeyReservation(key, digest, front_end(request).batch_retention_seconds)
