"""`tokenmill worker`: checks the store, loads the model and serves."""

import gc
import logging
import time
from collections.abc import Callable

from tokenmill.broker.store import check_store
from tokenmill.catalog import open_model
from tokenmill.logs import configure_logging
from tokenmill.settings import WorkerSettings
from tokenmill.tracing import Tracer
from tokenmill_worker.engine.build import build_engine, choose_device
from tokenmill_worker.loading.loader import load_model
from tokenmill_worker.model.checkpoint import weights_digest
from tokenmill_worker.model.interface import Model
from tokenmill_worker.serving.observer import Observer
from tokenmill_worker.serving.report import Reporter
from tokenmill_worker.serving.service import WorkerService
from tokenmill_worker.telemetry.metrics import WorkerCollector, serve_metrics

logger = logging.getLogger(__name__)


def run(settings: WorkerSettings, load: Callable[..., Model] = load_model) -> None:
    """Blocks until SIGTERM or SIGINT. `load` takes the arguments of `load_model`."""
    started = time.monotonic()
    configure_logging(settings.log_level, settings.log_format)
    tracer = Tracer(settings.otlp_endpoint, "tokenmill-worker") if settings.otlp_endpoint else None
    check_store(settings.redis_url)
    device = choose_device(settings.device)
    registry = None if settings.metrics_port is None else serve_metrics(settings.metrics_port)

    card = open_model(settings.model, weights=True)
    logger.info("loading %s on the %s", card.name, "GPU" if device == "cuda" else "CPU")
    engine = build_engine(card, settings, device, load)
    reporter = Reporter(
        card,
        engine,
        weights=weights_digest(card.folder),
        device=device,
        continues_across_weights=settings.continue_across_weights,
    )
    observer = Observer(reporter.identity.id, tracer)
    if registry:
        registry.register(WorkerCollector(reporter.identity, engine, observer.stats))
    # A full collection over torch's and Numba's objects would pause a step for tens of ms.
    gc.freeze()

    logger.info(
        "worker %s is ready after %.1f s, for %d sequences and %d tokens, at most %d in one",
        reporter.identity.id,
        time.monotonic() - started,
        engine.capacity.sequences,
        engine.capacity.tokens,
        engine.capacity.max_model_len,
    )
    WorkerService(
        engine,
        reporter,
        observer,
        redis_url=settings.redis_url,
        pool=card.pool,
        lease_seconds=settings.lease_seconds,
        stall_seconds=settings.stall_seconds,
        summary_seconds=settings.summary_seconds,
        finish_seconds=settings.finish_seconds,
    ).run()
    if tracer:
        tracer.close()
