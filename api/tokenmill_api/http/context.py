"""What a route takes from a request: the front end's parts, the caller and the body."""

from dataclasses import dataclass, field
from typing import Any

from fastapi import Request

from tokenmill.broker.store import Store
from tokenmill_api.files.transfers import Files
from tokenmill_api.http.auth import admin_key_required
from tokenmill_api.http.bodies import Bodies
from tokenmill_api.http.following import Follower
from tokenmill_api.jobs.pools import Pools
from tokenmill_api.jobs.submit import Submitter
from tokenmill_api.ledger.ledger import Ledger


@dataclass(frozen=True, slots=True)
class FrontEnd:
    store: Store
    pools: Pools
    submitter: Submitter
    ledger: Ledger
    files: Files
    keep_alive_seconds: float
    batch_retention_seconds: int
    bodies: Bodies = field(default_factory=Bodies)


def front_end(request: Request) -> FrontEnd:
    found: FrontEnd = request.state.front_end
    return found


def tenant_of(request: Request) -> str:
    tenant: str = request.state.tenant
    return tenant


def is_admin(request: Request) -> bool:
    return getattr(request.state, "is_admin", False)


async def require_admin(request: Request) -> None:
    """The dependency of every admin route, which alone lets it see all tenants."""
    if not is_admin(request):
        raise admin_key_required()
    request.state.sees_all = True


def owner_of(request: Request) -> str | None:
    """The tenant whose jobs the route may see, or None for all."""
    return None if getattr(request.state, "sees_all", False) else tenant_of(request)


def follower_of(request: Request) -> Follower:
    follower: Follower = request.state.follower
    return follower


def traceparent_of(request: Request) -> str:
    """Empty unless tracing is on."""
    return getattr(request.state, "traceparent", "")


async def read_json(request: Request) -> dict[str, Any]:
    """Refuses an oversized body without reading the rest of it."""
    async with front_end(request).bodies.json(request) as body:
        return body
