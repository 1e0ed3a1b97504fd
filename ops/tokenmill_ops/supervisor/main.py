"""`tokenmill serve`, from its checks to the request that it offers."""

import asyncio
import logging
import signal
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from tokenmill.broker.roster import Roster
from tokenmill.broker.store import check_store
from tokenmill.logs import configure_logging
from tokenmill_ops.admin_key import ServeRecord, keep_key, recording
from tokenmill_ops.flags import as_variables
from tokenmill_ops.store import claim_store
from tokenmill_ops.supervisor import preflight
from tokenmill_ops.supervisor.fleet import run_fleet
from tokenmill_ops.supervisor.plan import make_plan, metrics_ports_to_open
from tokenmill_ops.supervisor.settings import ServeSettings
from tokenmill_ops.supervisor.welcome import offer_administration, offer_request, route_to_try

logger = logging.getLogger(__name__)


def run(settings: ServeSettings, flag_variables: Mapping[str, str]) -> None:
    """Blocks until a signal. Raises StartupError if any part of the fleet cannot start."""
    configure_logging(settings.log_level, settings.log_format)
    # There is no child yet, and KeyboardInterrupt would wait for the downloads under way.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    port = preflight.check_port(settings.host, settings.port)
    for metrics_port in metrics_ports_to_open(settings):
        preflight.check_port("127.0.0.1", metrics_port)
    with ExitStack() as stack:
        if settings.redis_url:
            embedded_store = None
            check_store(settings.redis_url)
        else:
            limit = settings.store_memory_mib and settings.store_memory_mib * 2**20
            embedded_store = stack.enter_context(claim_store(settings.data_dir, limit))
        preflight.check_names(settings.model)
        with_own_template = preflight.check_overrides(settings)
        settings = settings.model_copy(update={"model": preflight.pin_models(settings.model)})
        is_built_in = bool(settings.max_workers) and not settings.is_attached
        read_model = partial(
            preflight.read_model,
            max_model_len=settings.max_model_len,
            is_built_in=is_built_in,
            trust_remote_code=settings.trust_remote_code,
            quantize=settings.quantize,
        )
        routes = dict(route_to_try(read_model(it), with_own_template) for it in settings.model)
        for model in settings.model if is_built_in else ():
            preflight.download_weights(model)
        data_dir = settings.data_dir.expanduser().absolute()
        key_file = _keep_admin_key(settings, data_dir)
        variables = {**flag_variables, **as_variables({"admin_key_file": key_file})}
        plan = make_plan(settings, variables, port, embedded_store)
        with suppress(OSError):  # the commands then need --url and --api-key
            # A front end listens on one of the addresses of `localhost`, and not on the other.
            url = plan.url.replace("//localhost:", "//127.0.0.1:")
            stack.enter_context(recording(data_dir, ServeRecord(url, keeps_key=bool(key_file))))

        def welcome() -> None:
            roster = plan.follower.roster if plan.follower else Roster()
            request = offer_request(plan.url, routes, roster, _needs_key(settings))
            administration = offer_administration(data_dir, key_file)
            text = f"\ntokenmill is serving at {plan.url}\n\n{request}\n\n{administration}\n"
            print(text, flush=True)

        asyncio.run(run_fleet(plan, on_ready=welcome))


def _keep_admin_key(settings: ServeSettings, data_dir: Path) -> Path | None:
    """With a store and files elsewhere, a fleet can serve without a data directory."""
    try:
        data_dir.mkdir(parents=True, exist_ok=True)
        return None if settings.admin_keys or settings.admin_key_file else keep_key(data_dir)
    except OSError as error:
        message = "cannot keep an admin key in %s: %s. Administration needs --admin-keys"
        logger.warning(message, data_dir, error.strerror)
        return None


def _needs_key(settings: ServeSettings) -> bool:
    is_loopback = settings.host in ("localhost", "::1") or settings.host.startswith("127.")
    return bool(settings.api_keys) or not (is_loopback or settings.allow_anonymous)
