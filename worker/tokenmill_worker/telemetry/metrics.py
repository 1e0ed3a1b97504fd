"""The worker's Prometheus metrics. They are read from the engine and the observer when scraped.

A worker has one model, which only `tokenmill_worker_info` names.
"""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from tokenmill.broker.fleet import WorkerReport
from tokenmill.errors import StartupError
from tokenmill_worker.interface import Engine
from tokenmill_worker.telemetry.job_stats import Histogram, JobStats

# Each metric's field of EngineStats, and its help text.
_GAUGES = {
    "num_requests_running": ("running_sequences", "Sequences in the last step."),
    "num_requests_waiting": ("waiting_sequences", "Sequences held but not in the last step."),
    "kv_cache_usage_perc": ("kv_usage", "The share of the KV cache in use, from 0 to 1."),
}
_COUNTERS = {
    "engine_steps": ("steps", "Forward passes."),
    "prompt_tokens": ("prompt_tokens", "Prompt tokens read, cached ones included."),
    "prefix_cache_queries": ("prompt_tokens", "Prompt tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("cached_prompt_tokens", "Prompt tokens found in the prefix cache."),
    "generation_tokens": ("generated_tokens", "Tokens generated."),
    "num_preemptions": ("preemptions", "Sequences that had to give up their KV blocks."),
    "logprob_rows": ("logprob_rows", "Token positions whose logprobs were computed."),
    "draft_tokens": ("draft_tokens", "Draft tokens proposed."),
    "draft_tokens_accepted": ("accepted_draft_tokens", "Draft tokens accepted."),
    "kernel_fallbacks": ("kernel_fallbacks", "Tuned kernels that gave way to their torch twins."),
}

# The same for JobStats.
_HISTOGRAMS = {
    "inter_token_latency_seconds": ("token_gap_seconds", "Between the tokens of one choice."),
    "batch_size": ("batch_size", "Sequences that got a token in a step."),
}
_HISTOGRAMS_BY_LANE = {
    "request_queue_time_seconds": ("queue_seconds", "From submission to the first claim."),
    "time_to_first_token_seconds": ("first_token_seconds", "From submission to the first token."),
    "e2e_request_latency_seconds": ("end_to_end_seconds", "From submission to completion."),
}
_COUNTERS_BY_LABEL = {
    ("job_endings", "status"): ("endings", "Jobs that ended while this worker held them."),
    ("request_success", "finished_reason"): ("finished_choices", "Choices that finished."),
}


class WorkerCollector(Collector):
    def __init__(self, identity: WorkerReport, engine: Engine, jobs: JobStats) -> None:
        self._identity = identity
        self._engine = engine
        self._jobs = jobs

    def collect(self) -> Iterator[Metric]:
        me = self._identity
        labels = {"model_name": me.model, "device": me.device, "version": me.version}
        yield InfoMetricFamily("tokenmill_worker", "What this worker runs.", labels)
        yield GaugeMetricFamily("tokenmill_max_batch", "Sequences that fit a step.", me.max_batch)
        yield from self._of_engine()
        yield from self._counts_of_jobs()
        yield from self._histograms_of_jobs()

    def _of_engine(self) -> Iterator[Metric]:
        stats = self._engine.stats
        for family, metrics in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, description) in metrics.items():
                yield family(f"tokenmill_{name}", description, value=getattr(stats, field))

    def _counts_of_jobs(self) -> Iterator[Metric]:
        description = "Jobs taken over from lost workers."
        yield CounterMetricFamily("tokenmill_failovers", description, self._jobs.failovers)
        for (name, label), (field, description) in _COUNTERS_BY_LABEL.items():
            family = CounterMetricFamily(f"tokenmill_{name}", description, labels=[label])
            for value, count in getattr(self._jobs, field).items():
                family.add_metric([str(value)], count)
            yield family

    def _histograms_of_jobs(self) -> Iterator[Metric]:
        for name, (field, description) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"tokenmill_{name}", description)
            _add_histogram(family, [], getattr(self._jobs, field))
            yield family
        for name, (field, description) in _HISTOGRAMS_BY_LANE.items():
            family = HistogramMetricFamily(f"tokenmill_{name}", description, labels=["lane"])
            for lane, histogram in getattr(self._jobs, field).items():
                _add_histogram(family, [str(lane)], histogram)
            yield family


def _add_histogram(family: HistogramMetricFamily, labels: list[str], histogram: Histogram) -> None:
    bounds = [*map(str, histogram.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    family.add_metric(labels, buckets, histogram.total)


def serve_metrics(port: int) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    try:
        start_http_server(port, registry=registry)
    except OSError as error:
        raise StartupError(f"cannot serve metrics on port {port}: {error.strerror}") from error
    return registry
