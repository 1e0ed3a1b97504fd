"""OpenAI's Batch API. A route only writes the ledger, and chores do the work."""

import re
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from tokenmill.broker.idempotency import find_job_id
from tokenmill.errors import RequestError
from tokenmill_api.dialects.registry import DIALECTS
from tokenmill_api.dialects.validation import Fields
from tokenmill_api.http.context import front_end, read_json, tenant_of
from tokenmill_api.http.openapi import json_body
from tokenmill_api.http.stopping import despite_a_stop
from tokenmill_api.http.streaming import json_response
from tokenmill_api.jobs.idempotency import refusing_reuse
from tokenmill_api.jobs.metadata import Metadata
from tokenmill_api.jobs.urls import endpoint_of
from tokenmill_api.ledger.agenda import Chore
from tokenmill_api.ledger.ledger import KeyReservation
from tokenmill_api.ledger.records import (
    BATCH_LISTING,
    RECORD_VERSION,
    Batch,
    BatchStatus,
    File,
    NewRecord,
)
from tokenmill_api.routes.generate import IdempotencyKey
from tokenmill_api.routes.records import (
    MAX_LIFETIME_SECONDS,
    find_record,
    list_records,
    reservation_for,
)

router = APIRouter(prefix="/v1/batches", tags=["batches"])

MAX_PAGE_SIZE = 100

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600}


class Expiry(Fields):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, le=MAX_LIFETIME_SECONDS)


class BatchRequest(Fields):
    input_file_id: str
    endpoint: str = Field(description=f"One of {', '.join(DIALECTS)}.")
    completion_window: str = "24h"
    """A number and one of s, m, h or d, up to 30d."""
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None


@router.post("", openapi_extra=json_body(BatchRequest))
async def create_batch(request: Request, idempotency_key: IdempotencyKey = None) -> Response:
    parts = front_end(request)
    body = await read_json(request)
    asked = BatchRequest.parse(body)
    new = _new_batch(asked, tenant_of(request), parts.batch_retention_seconds)
    reservation = reservation_for(request, idempotency_key, body)
    if reservation and (earlier := await _find_earlier(request, reservation)):
        return json_response(earlier.describe())
    file = await find_record(request, File, asked.input_file_id, "input_file_id")
    if file.purpose != "batch":
        message = f"The input file's purpose is {file.purpose!r}, and must be 'batch'."
        raise RequestError(message, param="input_file_id")
    batch = await despite_a_stop(parts.ledger.add(Batch, new, reservation, Chore.VALIDATE))
    return json_response(batch.describe())


@router.get("")
async def list_batches(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 20,
    after: Annotated[str | None, Query(description="The last id of the page before.")] = None,
) -> Response:
    """Newest first."""
    for name in ("$filter", "$orderby"):  # Azure's. A list that ignored them would mislead
        if name in request.query_params:
            message = f"'{name}' is not supported: batches are listed newest first."
            raise RequestError(message, param=name, code="unsupported_parameter")
    return await list_records(request, Batch, BATCH_LISTING, "desc", after, limit)


@router.get("/{batch_id}")
async def get_batch(request: Request, batch_id: str) -> Response:
    return json_response((await find_record(request, Batch, batch_id)).describe())


@router.post("/{batch_id}/cancel")
async def cancel_batch(request: Request, batch_id: str) -> Response:
    """The rows that have finished stay in the output file, and the others go to the error file."""
    batch = await find_record(request, Batch, batch_id)
    batch = await front_end(request).ledger.cancel(batch.id) or batch
    if batch.cancelling_at is None:
        message = f"The batch is {batch.status}, and can no longer be cancelled."
        raise RequestError(message, status=409, code="batch_not_cancellable")
    return json_response(batch.describe())


async def _find_earlier(request: Request, reservation: KeyReservation) -> Batch | None:
    """A repeat is answered even if its file has gone since."""
    parts = front_end(request)
    with refusing_reuse():
        batch_id = await find_job_id(parts.store, reservation.key, reservation.digest)
    return await parts.ledger.load(Batch, batch_id) if batch_id else None


def _new_batch(asked: BatchRequest, tenant: str, retention_seconds: int) -> NewRecord:
    endpoint = endpoint_of(asked.endpoint)
    if endpoint not in DIALECTS:
        raise RequestError(f"'endpoint' must be one of {', '.join(DIALECTS)}.", param="endpoint")
    batch_id, expiry = Batch.new_id(), asked.output_expires_after
    fields: dict[str, str | int] = {
        "version": RECORD_VERSION,
        "tenant": tenant,
        "path": f"scratch/{batch_id}",
        "endpoint": endpoint,
        "input_file_id": asked.input_file_id,
        "completion_window": asked.completion_window,
        "window_seconds": _window_seconds(asked.completion_window),
        "output_seconds": expiry.seconds if expiry else retention_seconds,
        "retention_seconds": retention_seconds,
        "metadata_json": msgspec.json.encode(asked.metadata).decode(),
        "status": BatchStatus.VALIDATING,
        "step": 0,
    }
    return NewRecord(id=batch_id, fields=fields, listings=[BATCH_LISTING])


def _window_seconds(window: str) -> int:
    match = re.fullmatch(r"([0-9]{1,7})([smhd])", window)
    seconds = int(match[1]) * _UNIT_SECONDS[match[2]] if match else 0
    if not 1 <= seconds <= MAX_LIFETIME_SECONDS:
        message = "'completion_window' must be a number and one of s, m, h or d, from 1s to 30d."
        raise RequestError(message, param="completion_window")
    return seconds
