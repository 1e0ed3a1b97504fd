"""A benchmark's figures, and their form as text."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from tokenmill_ops.bench.client import TimedReply
from tokenmill_ops.bench.workload import Clients, Load, Workload

_HEADINGS = (
    *("load", "requests", "failed", "output tok/s"),
    *("first p50 ms", "first p99 ms", "gap p50 ms", "gap p99 ms"),
)


@dataclass(frozen=True, slots=True)
class Percentiles:
    """By nearest rank. None without a sample."""

    p50: float | None
    p99: float | None


@dataclass(frozen=True, slots=True)
class Run:
    """One load's figures. Token counts and latencies cover only the requests that succeeded."""

    clients: int | None
    requests_per_second: float | None
    requests: int
    failed: int
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    output_tokens_per_second: float
    time_to_first_token_ms: Percentiles
    token_gap_ms: Percentiles
    """Between chunks with text. A server that puts several tokens in a chunk shows longer gaps."""
    failures: dict[str, int]
    """How many requests failed of each cause."""


@dataclass(frozen=True, slots=True)
class Report:
    model: str
    workload: Workload
    prompt_kind: str
    seed: int
    runs: list[Run]


def summarise(load: Load, replies: list[TimedReply], seconds: float) -> Run:
    answered = [reply for reply in replies if reply.failure is None]
    output_tokens = sum(reply.output_tokens for reply in answered)
    waits = (reply.arrivals[0] - reply.sent_at for reply in answered if reply.arrivals)
    gaps = (b - a for reply in answered for a, b in itertools.pairwise(reply.arrivals))
    return Run(
        clients=load.count if isinstance(load, Clients) else None,
        requests_per_second=None if isinstance(load, Clients) else load.requests_per_second,
        requests=len(replies),
        failed=len(replies) - len(answered),
        seconds=seconds,
        prompt_tokens=sum(reply.prompt_tokens for reply in answered),
        cached_tokens=sum(reply.cached_tokens for reply in answered),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        time_to_first_token_ms=_in_milliseconds(waits),
        token_gap_ms=_in_milliseconds(gaps),
        failures=dict(Counter(reply.failure for reply in replies if reply.failure is not None)),
    )


def render_table(report: Report) -> str:
    rows = [_HEADINGS, *map(_row, report.runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.rjust, row, widths)) for row in rows)
    return "\n".join([*_preamble(report), "", *lines])


def render_failures(report: Report) -> str:
    """Empty when every request succeeded."""
    return "\n".join(
        f"{_label(run)}: {count} of {run.requests} requests failed: {cause}"
        for run in report.runs
        for cause, count in run.failures.items()
    )


def _in_milliseconds(seconds: Iterable[float]) -> Percentiles:
    ordered = sorted(seconds)
    if not ordered:
        return Percentiles(None, None)
    p50, p99 = (1000 * ordered[math.ceil(len(ordered) * rank / 100) - 1] for rank in (50, 99))
    return Percentiles(p50, p99)


def _preamble(report: Report) -> list[str]:
    """What the server says that it did, which shows an ignored `ignore_eos` or a cache hit."""
    runs = report.runs
    answered = max(1, sum(run.requests - run.failed for run in runs))
    prompt = sum(run.prompt_tokens for run in runs) / answered
    cached = sum(run.cached_tokens for run in runs) / answered
    output = sum(run.output_tokens for run in runs) / answered
    return [
        f"{report.model} at {report.workload.path}, prompts as {report.prompt_kind}, "
        f"seed {report.seed}",
        f"mean tokens a request: {prompt:.1f} prompt ({cached:.1f} cached), {output:.1f} output",
    ]


def _label(run: Run) -> str:
    if run.clients is None:
        return f"{run.requests_per_second:g} req/s"
    return "1 client" if run.clients == 1 else f"{run.clients} clients"


def _row(run: Run) -> tuple[str, ...]:
    first, gap = run.time_to_first_token_ms, run.token_gap_ms
    figures = (run.output_tokens_per_second, first.p50, first.p99, gap.p50, gap.p99)
    cells = ("-" if figure is None else f"{figure:.1f}" for figure in figures)
    return (_label(run), str(run.requests), str(run.failed), *cells)
