"""Tokens a second through HTTP and Redis, beside any peers that are given."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

from benchmarks.chart import draw_chart
from benchmarks.product import STANDARD, measure, serving
from benchmarks.turns import Figures, in_turns, print_table
from tokenmill_ops.bench.workload import Clients, Load, PoissonArrivals, Workload

CLIENT_COUNTS = (1, 8, 32)
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_HEADINGS = ("Server", "Output tokens/s", "tokenmill's ratio", "First token, ms", "p99 gap, ms")
_PRECISIONS = {"16-bit": (), "int8": ("--quantize=int8",)}

Servers: TypeAlias = dict[str, object]
"""URLs by name."""


def standard(peer: str | None, peer_int8: str | None, chart: Path | None) -> None:
    """128 prompt tokens and 64 output tokens, at 1, 8 and 32 clients."""
    results = {}
    for (precision, flags), peers in zip(_PRECISIONS.items(), (peer, peer_int8), strict=True):
        with serving(*flags) as http:
            for count in CLIENT_COUNTS:
                results[precision, count] = _compare(_beside(http.base_url, peers), Clients(count))
    rows = ((*cell, *row) for cell, figures in results.items() for row in _rows(figures))
    print_table(("Weights", "Clients", *_HEADINGS), rows)
    if chart:
        chart.write_text(draw_chart(results))


def large(peer_large: str | None) -> None:
    """The same with SmolLM2-1.7B in int8, at 1 and 8 clients."""
    with serving("--quantize=int8", model=LARGE_MODEL) as http:
        servers = _beside(http.base_url, peer_large)
        results = {load.count: _compare(servers, load) for load in (Clients(1, 3), Clients(8))}
    rows = ((count, *row) for count, figures in results.items() for row in _rows(figures))
    print_table(("Clients", *_HEADINGS), rows)


def steadiness() -> None:
    """What `--prompt-tokens-per-stream` costs and gains, at 8 and 32 clients. 0 is no limit."""
    with ExitStack() as stack:
        flags = {str(limit): f"--prompt-tokens-per-stream={limit}" for limit in (3, 8, 0)}
        servers: Servers = {
            limit: stack.enter_context(serving(flag)).base_url for limit, flag in flags.items()
        }
        rows = [
            (count, limit, figures["rate"], figures["first"], figures["slow gap"])
            for count in CLIENT_COUNTS[1:]
            for limit, figures in _compare(servers, Clients(count)).items()
        ]
    print_table(("Clients", "Limit", "Output tokens/s", "First token, ms", "p99 gap, ms"), rows)


def general(peer: str | None) -> None:
    """Long prompts, and requests that arrive at random. A peer needs 2,200 tokens a slot."""
    long = replace(STANDARD, prompt_tokens=2048)
    cases: dict[str, tuple[Load, Workload]] = {
        "2,048-token prompts, 1 client": (Clients(1, requests=2), long),
        "2,048-token prompts, 4 clients": (Clients(4, requests=4), long),
        "Random arrivals, 1 a second": (PoissonArrivals(1, requests=24), STANDARD),
    }
    with serving() as http:
        servers = _beside(http.base_url, peer)
        results = {name: _compare(servers, *case) for name, case in cases.items()}
    rows = ((name, *row) for name, figures in results.items() for row in _rows(figures))
    print_table(("16-bit weights", *_HEADINGS), rows)


def _beside(url: object, peers: str | None) -> Servers:
    """`peers` is one URL, or `NAME=URL,NAME=URL`."""
    pairs = (each.rpartition("=") for each in peers.split(",")) if peers else ()
    return {"tokenmill": url} | {name or "peer": address for name, _, address in pairs}


def _compare(servers: Servers, load: Load, workload: Workload = STANDARD) -> dict[str, Figures]:
    return in_turns({name: partial(measure, url, load, workload) for name, url in servers.items()})


def _rows(results: dict[str, Figures]) -> Iterator[tuple[object, ...]]:
    ours = results["tokenmill"]
    for name, figures in results.items():
        ratio = "" if figures is ours else ours["rate"] / figures["rate"]
        yield name, figures["rate"], ratio, figures["first"], figures["slow gap"]
