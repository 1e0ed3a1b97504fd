"""The worker's Prometheus metrics. They are read from the engine when scraped."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenmill.errors import StartupError
from tokenmill_worker.interface import Engine

# Each metric's field of EngineStats, and its help text.
_GAUGES = {
    "num_requests_running": ("running_sequences", "Sequences in the last step."),
    "num_requests_waiting": ("waiting_sequences", "Sequences held but not in the last step."),
    "kv_cache_usage_perc": ("kv_usage", "The share of the KV cache in use, from 0 to 1."),
}
_COUNTERS = {
    "engine_steps": ("steps", "Forward passes."),
    "prompt_tokens": ("prompt_tokens", "Prompt tokens read, cached ones included."),
    "prefix_cache_hits": ("cached_prompt_tokens", "Prompt tokens found in the prefix cache."),
    "generation_tokens": ("generated_tokens", "Tokens generated."),
    "num_preemptions": ("preemptions", "Sequences that had to give up their KV blocks."),
    "logprob_rows": ("logprob_rows", "Token positions whose logprobs were computed."),
    "draft_tokens": ("draft_tokens", "Draft tokens proposed."),
    "draft_tokens_accepted": ("accepted_draft_tokens", "Draft tokens accepted."),
}


class EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        for family, metrics in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, description) in metrics.items():
                yield family(f"tokenmill_{name}", description, value=getattr(stats, field))


def serve_metrics(port: int) -> CollectorRegistry:
    registry = CollectorRegistry()
    try:
        start_http_server(port, registry=registry)
    except OSError as error:
        raise StartupError(f"cannot serve metrics on port {port}: {error.strerror}") from error
    return registry
