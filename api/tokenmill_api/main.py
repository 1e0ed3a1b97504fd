"""`tokenmill api`: takes the port, checks the store, reads the models and serves."""

import asyncio
import gc
import ipaddress
import logging
import resource
import signal
import socket
from contextlib import suppress

from prometheus_client import disable_created_metrics

from tokenmill.broker.roster import read_roster
from tokenmill.broker.store import Store, StoreUnavailable, check_store
from tokenmill.errors import StartupError
from tokenmill.logs import configure_logging
from tokenmill.settings import ApiSettings
from tokenmill_api.app import create_app
from tokenmill_api.http.server import BACKLOG, Server
from tokenmill_api.prompting.served import open_models

logger = logging.getLogger(__name__)

_WANTED_OPEN_FILES = 65536


def run(settings: ApiSettings) -> None:
    """Blocks until SIGTERM or SIGINT."""
    configure_logging(settings.log_level, settings.log_format)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    with bind(settings.host, settings.port) as listener:
        check_store(settings.redis_url)
        stored_tenants = asyncio.run(_read_tenants(settings.redis_url))
        is_closed = _check_exposure(listener, settings, stored_tenants)
        models = open_models(
            settings.model,
            settings.logits_processor,
            settings.max_model_len,
            engine=settings.engine,
            chat_templates=settings.chat_template,
            reply_formats=settings.reply_format,
        )
        server = Server(
            create_app(settings, models, stored_tenants=stored_tenants, is_closed=is_closed),
            drain_seconds=settings.drain_seconds,
            header_timeout_seconds=settings.header_timeout_seconds,
        )
        _allow_many_connections()
        # For a signal just before uvicorn sets its handlers, or just after it has removed them.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        gc.freeze()
        logger.info("listening on %s port %d", *listener.getsockname()[:2])
        server.run_on(listener)


def bind(host: str, port: int) -> socket.socket:
    """Done first, so that a busy port is reported before anything slow."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(BACKLOG)
    except OSError as error:
        listener.close()
        raise StartupError(f"cannot listen on {host} port {port}: {error.strerror}") from error
    return listener


async def _read_tenants(url: str) -> frozenset[str]:
    """Those that an admin has given keys."""
    async with Store(url) as store:
        try:
            return (await read_roster(store)).tenants
        except StoreUnavailable as error:
            raise StartupError(f"cannot read the keys from {store.public_url}: {error}") from error


def _check_exposure(listener: socket.socket, settings: ApiSettings, stored: frozenset[str]) -> bool:
    """Returns whether every request needs a key, whatever the roster may come to say."""
    if ipaddress.ip_address(listener.getsockname()[0]).is_loopback or settings.allow_anonymous:
        return bool(stored)
    # `serve` makes the key file unasked, so that alone does not show that keys are meant.
    if not (settings.api_keys or settings.admin_keys or stored):
        raise StartupError(
            f"--host {settings.host} lets other machines in, and no keys are set: set "
            "TOKENMILL_API_KEYS=tenant:key or TOKENMILL_ADMIN_KEYS, or pass --allow-anonymous"
        )
    return True


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
