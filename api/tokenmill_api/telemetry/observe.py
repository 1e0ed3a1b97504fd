"""Metrics, traces and the status page of a front end."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import APIRouter, FastAPI

from tokenmill.settings import ApiSettings
from tokenmill.tracing import Tracer
from tokenmill_api.page import page_router
from tokenmill_api.telemetry.metrics import metrics_router
from tokenmill_api.telemetry.tracing import Tracing
from tokenmill_api.telemetry.traffic import Measuring, Traffic


def observe(app: FastAPI, settings: ApiSettings) -> None:
    """Called last, so that its middleware is outermost."""
    traffic = Traffic()
    tracer = Tracer(settings.otlp_endpoint, "tokenmill-api") if settings.otlp_endpoint else None

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        summaries = asyncio.create_task(traffic.log_summaries(settings.summary_seconds))
        yield
        summaries.cancel()
        if tracer:
            await asyncio.to_thread(tracer.close)

    app.include_router(APIRouter(lifespan=lifespan))
    app.include_router(metrics_router(traffic.registry))
    app.include_router(page_router())
    app.add_middleware(Measuring, traffic=traffic)
    if tracer:
        app.add_middleware(Tracing, tracer=tracer)
