"""Turns the settings of `tokenmill serve` into the processes to run."""

from collections.abc import Mapping

from tokenmill.settings import ApiSettings, ChoresSettings, WorkerSettings
from tokenmill_ops.flags import as_variables
from tokenmill_ops.store import EmbeddedStore
from tokenmill_ops.supervisor.child import GRACE_SECONDS, Service, tokenmill_command
from tokenmill_ops.supervisor.engine_gpus import place_engines
from tokenmill_ops.supervisor.environment import variables_for
from tokenmill_ops.supervisor.fleet import Plan
from tokenmill_ops.supervisor.following import ModelFollower
from tokenmill_ops.supervisor.placement import assign_gpus, find_cores, find_gpus
from tokenmill_ops.supervisor.planner import Planner
from tokenmill_ops.supervisor.settings import ServeSettings

_LOOPBACK_FOR_WILDCARD = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def make_plan(
    settings: ServeSettings,
    flag_variables: Mapping[str, str],
    port: int,
    embedded_store: EmbeddedStore | None,
) -> Plan:
    """Every child gets the flags that it reads, as variables."""
    redis_url = embedded_store.url if embedded_store else settings.redis_url
    variables = {
        **flag_variables,
        **as_variables({"redis_url": redis_url, "port": port}),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # the children share one terminal
    }
    models = [f"--model={model}" for model in settings.model]
    services = [
        Service(
            "the front end",
            tokenmill_command("api", *models),
            variables_for(ApiSettings.model_fields, variables),
            grace_seconds=settings.drain_seconds + GRACE_SECONDS,
        ),
        Service(
            "the chores",
            tokenmill_command("chores", *models),
            variables_for(ChoresSettings.model_fields, variables),
        ),
    ]
    gpus = _gpus_for_built_in(settings)
    cores = [] if gpus or settings.threads or settings.is_attached else find_cores()
    for_workers = variables_for(WorkerSettings.model_fields, variables)
    follower = ModelFollower(Planner(settings, for_workers, gpus, len(cores)), settings.model)
    return Plan(
        redis_url,
        embedded_store,
        services,
        _url(settings.host, port),
        follower.flagged_pools,
        cores,
        compiles_kernels=not settings.is_attached,
        follower=follower,
    )


def metrics_ports_to_open(settings: ServeSettings) -> list[int]:
    """Without those of the workers for which there is no GPU."""
    if not settings.metrics_port:
        return []
    num_models, fewest, most = len(settings.model), settings.min_workers, settings.max_workers
    counts = [most] * num_models
    if settings.is_attached:
        counts = [len(row) for row in place_engines(settings)]
    elif gpus := _gpus_for_built_in(settings):
        counts = [len(row) for row in assign_gpus(gpus, num_models, most, fewest)]
    return [
        port
        for index, count in enumerate(counts)
        for port in settings.metrics_ports_of(index)[:count]
        if port
    ]


def _gpus_for_built_in(settings: ServeSettings) -> list[str]:
    return [] if settings.is_attached or settings.device == "cpu" else find_gpus()


def _url(host: str, port: int) -> str:
    host = _LOOPBACK_FOR_WILDCARD.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
