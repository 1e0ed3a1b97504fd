"""OpenAI's Files API."""

from contextlib import aclosing
from typing import Annotated, Literal, get_args
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from tokenmill.errors import RequestError
from tokenmill_api.files.expiry import read_lifetime
from tokenmill_api.files.multipart import MAX_FILE_BYTES, MAX_FORM_BYTES, Form, too_large
from tokenmill_api.http.context import front_end, tenant_of
from tokenmill_api.http.stopping import despite_a_stop
from tokenmill_api.http.streaming import json_response
from tokenmill_api.ledger.ledger import Order
from tokenmill_api.ledger.records import File, file_listing, new_file
from tokenmill_api.routes.generate import IdempotencyKey
from tokenmill_api.routes.records import (
    MAX_LIFETIME_SECONDS,
    find_record,
    list_records,
    reservation_for,
)

router = APIRouter(prefix="/v1/files", tags=["files"])

Purpose = Literal["batch", "user_data", "assistants", "fine-tune", "vision", "evals"]
MAX_PAGE_SIZE = 10_000

_ANCHOR, _SECONDS = "expires_after[anchor]", "expires_after[seconds]"
_FORM_SCHEMA = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"enum": get_args(Purpose)},
        _ANCHOR: {"const": "created_at"},
        _SECONDS: {"type": "integer", "minimum": 1, "maximum": MAX_LIFETIME_SECONDS},
    },
}
_FORM_BODY = {"required": True, "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}}}


@router.post("", openapi_extra={"requestBody": _FORM_BODY})
async def upload_file(request: Request, idempotency_key: IdempotencyKey = None) -> Response:
    """Stores a file of up to 2 GiB. Its content is checked only when a batch reads it."""
    parts = front_end(request)
    form = Form(request.headers.get("content-type", ""))
    pieces = parts.bodies.pieces(request, MAX_FILE_BYTES + MAX_FORM_BYTES, too_large)
    async with parts.files.draft() as draft, aclosing(pieces):
        await parts.files.receive(draft, form, pieces)
        filename, purpose = form.finish(), _purpose(form)
        lifetime = read_lifetime(form.fields, MAX_LIFETIME_SECONDS)
        usual_lifetime = parts.batch_retention_seconds if purpose == "batch" else None
        new = new_file(
            tenant=tenant_of(request),
            path=draft.path,
            filename=filename,
            purpose=purpose,
            size=draft.size,
            lifetime_seconds=lifetime or usual_lifetime,
        )
        asked = [filename, purpose, lifetime, form.file_hash.hexdigest()]
        reservation = reservation_for(request, idempotency_key, asked)
        file = await despite_a_stop(parts.ledger.add(File, new, reservation))
        draft.is_taken = file.path == draft.path
    return json_response(file.describe())


@router.get("")
async def list_files(
    request: Request,
    purpose: Literal[Purpose, "batch_output", "assistants_output", "fine-tune-results"]
    | None = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = MAX_PAGE_SIZE,
    order: Order = "desc",
    after: Annotated[str | None, Query(description="The last id of the page before.")] = None,
) -> Response:
    return await list_records(request, File, file_listing(purpose), order, after, limit)


@router.get("/{file_id}")
async def get_file(request: Request, file_id: str) -> Response:
    return json_response((await find_record(request, File, file_id)).describe())


@router.get("/{file_id}/content")
async def download_file(request: Request, file_id: str) -> Response:
    file = await find_record(request, File, file_id)
    headers = {
        "content-length": str(file.size),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
        "x-content-type-options": "nosniff",
    }
    pieces = await front_end(request).files.read(file)
    return StreamingResponse(pieces, headers=headers, media_type="application/octet-stream")


@router.delete("/{file_id}")
async def delete_file(request: Request, file_id: str) -> Response:
    """A batch that is past validation no longer needs its file."""
    parts, file = front_end(request), await find_record(request, File, file_id)
    await parts.store.check_writable()  # or the bytes would go, and their record stay
    await despite_a_stop(parts.files.delete(file))
    return json_response({"id": file_id, "object": "file", "deleted": True})


def _purpose(form: Form) -> str:
    purpose = form.fields.get("purpose", "").strip().strip('"')  # some write every field as JSON
    if purpose not in get_args(Purpose):
        message = f"'purpose' must be one of {', '.join(get_args(Purpose))}."
        raise RequestError(message, param="purpose")
    return purpose
