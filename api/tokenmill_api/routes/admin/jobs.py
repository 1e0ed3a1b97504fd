"""Every tenant's jobs. The answers are those that a tenant gets for its own."""

import logging

from fastapi import APIRouter, Request, Response

from tokenmill.broker.usage import read_users
from tokenmill.jobs import DEFAULT_TENANT
from tokenmill_api.http.auth import ADMIN_PREFIX
from tokenmill_api.http.context import follower_of, front_end
from tokenmill_api.routes import jobs
from tokenmill_api.routes.admin.keys import check_tenant

logger = logging.getLogger(__name__)

router = APIRouter(prefix=f"{ADMIN_PREFIX}/jobs")


@router.get("")
async def list_all_jobs(
    request: Request,
    limit: jobs.PageSize = 20,
    after: jobs.Cursor = None,
    status: jobs.StatusFilter = None,
    tenant: str | None = None,
) -> Response:
    """Newest first, without their results."""
    if tenant is None:
        parts, follower = front_end(request), follower_of(request)
        # A tenant whose key has left the environment is still known by its usage.
        tenants = await read_users(parts.store, parts.pools.shards)
        tenants |= follower.keys.tenants | follower.roster.tenants | {DEFAULT_TENANT}
    else:
        check_tenant(tenant)
        tenants = {tenant}
    return await jobs.page_response(request, tenants, status, after, limit)


router.get("/{job_id}", name="get_any_job")(jobs.get_job)


@router.post("/{job_id}/cancel")
async def cancel_any_job(request: Request, job_id: str) -> Response:
    """Cancels the job unless it has ended, and returns it."""
    response = await jobs.cancel_job(request, job_id)
    logger.info("an admin has cancelled %s", job_id)
    return response


@router.delete("/{job_id}")
async def delete_any_job(request: Request, job_id: str) -> Response:
    """Cancels the job unless it has ended, and forgets it with its prompt and its reply."""
    response = await jobs.delete_job(request, job_id)
    logger.info("an admin has deleted %s", job_id)
    return response
