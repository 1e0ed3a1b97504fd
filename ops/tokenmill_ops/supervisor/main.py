"""`tokenmill serve`, from its checks to the request that it offers."""

import asyncio
import json
import shlex
import signal
from collections.abc import Mapping
from contextlib import ExitStack

from tokenmill.broker.store import check_store
from tokenmill.logs import configure_logging
from tokenmill_ops.store import claim_store
from tokenmill_ops.supervisor import preflight
from tokenmill_ops.supervisor.fleet import run_fleet
from tokenmill_ops.supervisor.plan import make_plan, metrics_ports_to_open
from tokenmill_ops.supervisor.settings import ServeSettings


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
        has_chat = [
            preflight.check_model(
                model,
                max_model_len=settings.max_model_len,
                is_built_in=is_built_in,
                trust_remote_code=settings.trust_remote_code,
                quantize=settings.quantize,
            )
            for model in settings.model
        ]
        for model in settings.model if is_built_in else ():
            preflight.download_weights(model)
        plan = make_plan(settings, flag_variables, port, embedded_store)
        name = plan.pools[0].model
        takes_messages = has_chat[0] or name in with_own_template
        welcome = _welcome(plan.url, name, takes_messages, bool(settings.api_keys))
        asyncio.run(run_fleet(plan, on_ready=lambda: print(welcome, flush=True)))


def _welcome(url: str, model: str, has_chat: bool, needs_key: bool) -> str:
    route, body = "completions", {"prompt": "Once upon a time", "max_tokens": 64}
    if has_chat:
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    request = json.dumps({"model": model, **body, "temperature": 0, "stream": True})
    key = '-H "Authorization: Bearer $TOKENMILL_API_KEY" ' if needs_key else ""
    return (
        f"\ntokenmill is serving at {url}\n\n"
        f"  curl -N {shlex.quote(f'{url}/v1/{route}')} -H 'Content-Type: application/json' \\\n"
        f"    {key}-d {shlex.quote(request)}\n"
    )
