"""A busy worker's periodic line on its throughput and latency."""

import asyncio
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from tokenmill_worker.interface import Engine, EngineStats
from tokenmill_worker.telemetry.job_stats import Histogram, JobStats

logger = logging.getLogger("tokenmill_worker.summary")  # users filter by this documented name


@dataclass(frozen=True, slots=True)
class _Sum:
    seconds: float
    count: int

    @classmethod
    def of(cls, histograms: Iterable[Histogram]) -> Self:
        pairs = [(histogram.total, sum(histogram.counts)) for histogram in histograms]
        return cls(sum(seconds for seconds, _ in pairs), sum(count for _, count in pairs))

    def mean_ms_since(self, earlier: Self) -> float | None:
        count = self.count - earlier.count
        return round(1000 * (self.seconds - earlier.seconds) / count, 1) if count else None


@dataclass(frozen=True, slots=True)
class Reading:
    at: float
    engine: EngineStats
    first_tokens: _Sum
    token_gaps: _Sum

    @classmethod
    def of(cls, engine: EngineStats, jobs: JobStats, at: float) -> Self:
        first_tokens = _Sum.of(jobs.first_token_seconds.values())
        return cls(at, replace(engine), first_tokens, _Sum.of([jobs.token_gap_seconds]))


async def log_summaries(engine: Engine, jobs: JobStats, every_seconds: float) -> None:
    """Runs until it is cancelled. With 0 it returns at once."""
    now = Reading.of(engine.stats, jobs, time.monotonic())
    while every_seconds:
        await asyncio.sleep(every_seconds)
        before, now = now, Reading.of(engine.stats, jobs, time.monotonic())
        log_summary(before, now)


def log_summary(before: Reading, now: Reading) -> None:
    old, new, seconds = before.engine, now.engine, now.at - before.at
    if new.steps == old.steps or seconds <= 0:
        return
    prompt = new.prompt_tokens - old.prompt_tokens
    cached = new.cached_prompt_tokens - old.cached_prompt_tokens
    output = new.generated_tokens - old.generated_tokens
    first_token_ms = now.first_tokens.mean_ms_since(before.first_tokens)
    token_gap_ms = now.token_gaps.mean_ms_since(before.token_gaps)
    fields = {
        "output_tokens_per_second": round(output / seconds, 1),
        "prompt_tokens_per_second": round(prompt / seconds, 1),
        "prefix_hit_rate": round(cached / prompt, 3) if prompt else None,
        "first_token_ms": first_token_ms,
        "token_gap_ms": token_gap_ms,
        "running_sequences": new.running_sequences,
        "waiting_sequences": new.waiting_sequences,
        "kv_usage": round(new.kv_usage, 3),
    }
    parts = [
        f"{output / seconds:.1f} output and {prompt / seconds:.1f} prompt tokens/s",
        first_token_ms is not None and f"first token {first_token_ms:.0f} ms",
        token_gap_ms is not None and f"token gap {token_gap_ms:.1f} ms",
        f"{new.running_sequences} running, {new.waiting_sequences} waiting",
        f"KV {new.kv_usage:.0%}",
        prompt > 0 and f"prefix hits {cached / prompt:.0%}",
    ]
    logger.info(", ".join(part for part in parts if part), extra={"fields": fields})
