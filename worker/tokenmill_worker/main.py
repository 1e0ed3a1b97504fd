"""`tokenmill worker`: checks the store, brings an engine up and serves."""

import gc
import logging
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from tokenmill.broker.store import check_store
from tokenmill.catalog import ModelCard, open_model
from tokenmill.engines import check_can_pool
from tokenmill.errors import StartupError
from tokenmill.logs import configure_logging
from tokenmill.settings import WorkerSettings
from tokenmill.tracing import Tracer
from tokenmill_worker.heap import trim_heap
from tokenmill_worker.interface import Engine
from tokenmill_worker.loading.card import fetch_card, fetching_card
from tokenmill_worker.serving.observer import Observer
from tokenmill_worker.serving.report import Reporter
from tokenmill_worker.serving.service import WorkerService
from tokenmill_worker.telemetry.metrics import WorkerCollector, serve_metrics

if TYPE_CHECKING:
    from tokenmill_worker.model.interface import Model

logger = logging.getLogger(__name__)


def run(settings: WorkerSettings, load: "Callable[..., Model] | None" = None) -> None:
    """Blocks until SIGTERM or SIGINT. `load` stands in for the built-in engine's `load_model`."""
    configure_logging(settings.log_level, settings.log_format)
    worker = _Worker(settings)
    if settings.is_attached:
        _run_attached(worker, settings)
    else:
        _run_built_in(worker, settings, load)
    if worker.tracer:
        worker.tracer.close()


class _Worker:
    """What outlasts an engine."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._began = time.monotonic()
        endpoint, port = settings.otlp_endpoint, settings.metrics_port
        self.tracer = Tracer(endpoint, "tokenmill-worker") if endpoint else None
        check_store(settings.redis_url)
        self._registry = None if port is None else serve_metrics(port)

    def serve(self, card: ModelCard, engine: Engine, *, weights: str, device: str) -> bool:
        """Returns whether it was told to stop."""
        settings, capacity = self._settings, engine.capacity
        reporter = Reporter(
            card,
            engine,
            weights=weights,
            device=device,
            continues_across_weights=settings.continue_across_weights,
        )
        observer = Observer(reporter.identity.id, self.tracer)
        collector = WorkerCollector(reporter.identity, engine, observer.stats)
        if self._registry:
            self._registry.register(collector)
        # A full collection over torch's and Numba's objects would pause a step for tens of ms.
        gc.freeze()
        trim_heap()

        logger.info(
            "worker %s is ready after %.1f s, for %d sequences and %d tokens, at most %d in one",
            reporter.identity.id,
            time.monotonic() - self._began,
            capacity.sequences,
            capacity.tokens,
            capacity.max_model_len,
        )
        service = WorkerService(
            engine,
            reporter,
            observer,
            redis_url=settings.redis_url,
            pool=card.pool,
            lease_seconds=settings.lease_seconds,
            stall_seconds=settings.stall_seconds,
            summary_seconds=settings.summary_seconds,
            finish_seconds=settings.finish_seconds,
        )
        service.run()
        if self._registry:
            self._registry.unregister(collector)
        self._began = time.monotonic()
        return service.was_told_to_stop


def _run_built_in(
    worker: _Worker, settings: WorkerSettings, load: "Callable[..., Model] | None"
) -> None:
    with ExitStack() as stack:
        if load is None:
            wait_for_card = stack.enter_context(fetching_card(settings))
        else:  # which may run models that the built-in loader refuses
            wait_for_card = partial(fetch_card, settings.model, settings.max_model_len)

        # These import torch, which an attached worker does not have.
        from tokenmill_worker.engine.build import build_engine, choose_device
        from tokenmill_worker.loading.loader import load_model
        from tokenmill_worker.model.checkpoint import weights_digest

        device = choose_device(settings.device)
        card = wait_for_card()
    if settings.logits_processor:  # a plugin may encode text, and a step must not wait for a parse
        card.tokenizer.encode("", add_special_tokens=False)
    logger.info("loading %s on the %s", card.name, "GPU" if device == "cuda" else "CPU")
    engine = build_engine(card, settings, device, load or load_model)
    worker.serve(card, engine, weights=weights_digest(card.folder), device=device)


def _run_attached(worker: _Worker, settings: WorkerSettings) -> None:
    """An engine that is lost is waited for and checked again, unless it was the worker's own."""
    from tokenmill_worker.attached.connection import Connection, last_words, own_engine
    from tokenmill_worker.sampling.structured import GrammarCompiler

    _end_at_signals()
    card = open_model(settings.model, max_model_len=settings.max_model_len)
    check_can_pool(settings.engine, card)
    with own_engine(settings, card) as process:
        grammars = None if card.pooler else GrammarCompiler(card)
        while True:
            with closing(Connection(settings, card, process, settings.stall_seconds)) as connection:
                found = connection.examine(settings.engine_start_seconds)
                for finding in found.findings:
                    if finding.verdict == "FAILED":
                        cause = f"{finding.subject}: {finding.detail}"
                        raise StartupError(f"{connection.name} fails the check of its {cause}")
                    level = logging.INFO if finding.verdict == "ok" else logging.WARNING
                    logger.log(level, "%s: %s", finding.subject, finding.detail)
                engine = connection.attach(found, settings, grammars)
                if worker.serve(card, engine, weights=found.weights, device=settings.engine):
                    return
                _end_at_signals()
            logger.error("%s is lost: %s", connection.name, engine.lost.result())
            if process:
                lines = process.stop()
                logger.error("the engine's last output was:\n%s", "\n".join(lines))
                raise StartupError(f"the engine is lost: {last_words(lines)}")


def _end_at_signals() -> None:
    """Outside the fleet there is nothing to hand back, and the keeper ends the engine."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
