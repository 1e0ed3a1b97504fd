"""What a route takes from a request: the front end's parts, the caller and the body."""

from dataclasses import dataclass
from typing import Any

from fastapi import Request

from tokenmill.broker.store import Store
from tokenmill.errors import RequestError
from tokenmill_api.files.transfers import Files
from tokenmill_api.jobs.pools import Pools
from tokenmill_api.jobs.submit import Submitter
from tokenmill_api.ledger.ledger import Ledger
from tokenmill_api.limits import MAX_BODY_BYTES, decode_json


@dataclass(frozen=True, slots=True)
class FrontEnd:
    store: Store
    pools: Pools
    submitter: Submitter
    ledger: Ledger
    files: Files
    keep_alive_seconds: float
    batch_retention_seconds: int


def front_end(request: Request) -> FrontEnd:
    found: FrontEnd = request.state.front_end
    return found


def tenant_of(request: Request) -> str:
    tenant: str = request.state.tenant
    return tenant


def traceparent_of(request: Request) -> str:
    """Empty unless tracing is on."""
    return getattr(request.state, "traceparent", "")


async def read_json(request: Request) -> dict[str, Any]:
    """Refuses an oversized body without reading the rest of it."""
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise _too_large()
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise _too_large()
    return decode_json(bytes(body))


def _too_large() -> RequestError:
    return RequestError(
        f"The body is larger than {MAX_BODY_BYTES // 2**20} MiB.", status=413, code="body_too_large"
    )
