"""Puts the front end together."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager

from fastapi import FastAPI
from starlette.types import ASGIApp

from tokenmill import __version__
from tokenmill.broker.store import Store
from tokenmill.errors import StartupError
from tokenmill.settings import ApiSettings
from tokenmill_api.files.storage import Storage
from tokenmill_api.files.transfers import Files
from tokenmill_api.http.auth import Authentication, Keys
from tokenmill_api.http.bodies import Bodies
from tokenmill_api.http.browsers import ForeignPages, allowing_origins
from tokenmill_api.http.context import FrontEnd
from tokenmill_api.http.errors import install_error_handlers
from tokenmill_api.http.following import Follower
from tokenmill_api.http.headers import ReplyHeaders
from tokenmill_api.http.openapi import finish_document
from tokenmill_api.http.paths import PlainPaths
from tokenmill_api.http.stopping import Stopping
from tokenmill_api.jobs.conversations import Conversations
from tokenmill_api.jobs.lineup import ModelKeeper
from tokenmill_api.jobs.pools import Pools
from tokenmill_api.jobs.quotas import Quotas
from tokenmill_api.jobs.submit import Policy, Submitter
from tokenmill_api.ledger.ledger import Ledger
from tokenmill_api.prompting.served import ServedModel
from tokenmill_api.routes import (
    batches,
    counting,
    files,
    generate,
    jobs,
    responses,
    system,
    tokenize,
    usage,
)
from tokenmill_api.routes.admin import router as admin
from tokenmill_api.telemetry.observe import observe
from tokenmill_api.webhooks.destinations import parse_destinations


class _App(FastAPI):
    """FastAPI sends a 500 from outside any added middleware, and that needs these headers too."""

    allowed_origins: Sequence[str] = ()

    def build_middleware_stack(self) -> ASGIApp:
        app = super().build_middleware_stack()
        if self.allowed_origins:
            app = allowing_origins(app, self.allowed_origins)
        return ReplyHeaders(PlainPaths(app))


def create_app(
    settings: ApiSettings,
    models: Sequence[ServedModel],
    *,
    stored_tenants: Collection[str] = (),
    is_closed: bool = False,
) -> FastAPI:
    """Limits and webhooks may name `stored_tenants`. `is_closed` asks for keys in any case."""
    keys = Keys(settings.api_keys, _admin_keys(settings), is_closed=is_closed, awaits_roster=True)
    tenants = keys.tenants.union(stored_tenants)
    policy = _policy(settings, tenants)
    storage = Storage(settings.files_location)
    hooked = _tenants_with_webhooks(settings.webhooks, tenants)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, object]]:
        async with Store(settings.redis_url) as store:
            pools, ledger = Pools(store, models, settings.shards), Ledger(store)
            follower = Follower(store, keys, ModelKeeper(settings, models), pools, hooked)
            await follower.start()
            parts = FrontEnd(
                store=store,
                pools=pools,
                submitter=Submitter(store, pools, policy),
                ledger=ledger,
                files=Files(ledger, storage),
                keep_alive_seconds=settings.keep_alive_seconds,
                batch_retention_seconds=settings.batch_retention_seconds,
                bodies=Bodies(settings.body_timeout_seconds, settings.body_memory_mib * 2**20),
            )
            duties = pools, follower, Conversations(store)
            running = [asyncio.create_task(each.run()) for each in duties]
            yield {"front_end": parts, "follower": follower}
            for task in running:
                task.cancel()
            await asyncio.wait(running)

    app = _App(
        title="tokenmill",
        version=__version__,
        summary="The OpenAI API, on a fleet that ends every request it accepts exactly once.",
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    app.allowed_origins = settings.allow_origin
    install_error_handlers(app)
    for routes in (generate, counting, responses, jobs, files, batches, tokenize, usage, system):
        app.include_router(routes.router)
    app.include_router(admin.router)
    app.add_middleware(Stopping)
    app.add_middleware(Authentication, keys=keys)
    app.add_middleware(ForeignPages, allowed_origins=settings.allow_origin, keys=keys)
    observe(app, settings)
    finish_document(app)
    return app


def _admin_keys(settings: ApiSettings) -> list[str]:
    if (path := settings.admin_key_file) is None:
        return settings.admin_keys
    try:
        return [*settings.admin_keys, path.read_text("utf-8-sig", "replace").strip()]
    except OSError as error:
        raise StartupError(f"--admin-key-file {path} cannot be read: {error.strerror}") from error


def _tenants_with_webhooks(entries: Sequence[str], tenants: frozenset[str]) -> set[str]:
    hooked = set(parse_destinations(entries))
    if strangers := sorted(hooked - tenants):
        known = ", ".join(sorted(tenants))
        raise StartupError(f"TOKENMILL_WEBHOOKS names {strangers[0]!r}; the tenants are: {known}")
    return hooked


def _policy(settings: ApiSettings, tenants: Collection[str]) -> Policy:
    return Policy(
        max_queued_jobs=settings.max_queued_jobs,
        quotas=Quotas(settings.tenant_max_queued_jobs, settings.tenant_tokens_per_minute, tenants),
        is_strict=settings.strict_requests,
        max_attempts=settings.max_attempts,
        deadline_seconds=settings.deadline_seconds,
        retention_seconds=settings.retention_seconds,
        foreground_retention_seconds=min(
            settings.foreground_retention_seconds, settings.retention_seconds
        ),
    )
