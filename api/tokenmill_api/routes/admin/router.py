"""Every route under /v1/admin."""

from fastapi import APIRouter, Depends

from tokenmill_api.http.context import require_admin
from tokenmill_api.routes.admin import jobs, keys, models, usage, workers

router = APIRouter(tags=["admin"], dependencies=[Depends(require_admin)])
for routes in (keys, models, workers, jobs, usage):
    router.include_router(routes.router)
