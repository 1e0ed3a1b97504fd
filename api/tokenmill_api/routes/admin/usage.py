"""Every tenant's usage."""

from fastapi import APIRouter, Request, Response

from tokenmill_api.http.auth import ADMIN_PREFIX
from tokenmill_api.routes import usage
from tokenmill_api.routes.admin.keys import check_tenant

router = APIRouter(prefix=f"{ADMIN_PREFIX}/usage")


@router.get("")
async def list_all_usage(
    request: Request,
    since: usage.Since = None,
    until: usage.Until = None,
    model: str | None = None,
    tenant: str | None = None,
) -> Response:
    """By day, tenant and model, oldest first."""
    if tenant is not None:
        check_tenant(tenant)
    return await usage.usage_response(request, tenant, since, until, model)
