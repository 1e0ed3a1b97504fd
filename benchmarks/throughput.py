"""Tokens a second through HTTP and Redis, beside a peer if one is given."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.chart import draw_chart
from benchmarks.product import STANDARD, measure, serving
from benchmarks.turns import Figures, in_turns, print_table
from tokenmill_ops.bench.workload import Clients, Load, PoissonArrivals, Workload

CLIENT_COUNTS = (1, 8, 32)
_HEADINGS = ("Output tokens/s", "Peer", "Ratio", "First token, ms", "Peer", "p99 gap, ms", "Peer")
_PRECISIONS = {"16-bit": (), "int8": ("--quantize=int8",)}


def standard(peer: str | None, peer_int8: str | None, chart: Path | None) -> None:
    """128 prompt tokens and 64 output tokens, at 1, 8 and 32 clients."""
    results = {}
    for (precision, flags), peer_url in zip(_PRECISIONS.items(), (peer, peer_int8), strict=True):
        with serving(*flags) as http:
            for count in CLIENT_COUNTS:
                results[precision, count] = _compare(http.base_url, peer_url, Clients(count))
    rows = ((*cell, *_row(figures)) for cell, figures in results.items())
    print_table(("Weights", "Clients", *_HEADINGS), rows)
    if chart:
        chart.write_text(draw_chart(results))


def general(peer: str | None) -> None:
    """Long prompts, and requests that arrive at random. The peer needs 2,200 tokens a slot."""
    long = replace(STANDARD, prompt_tokens=2048)
    cases: dict[str, tuple[Load, Workload]] = {
        "2,048-token prompts, 1 client": (Clients(1, requests=2), long),
        "2,048-token prompts, 4 clients": (Clients(4, requests=4), long),
        "Random arrivals, 1 a second": (PoissonArrivals(1, requests=24), STANDARD),
    }
    with serving() as http:
        rows = [(name, *_row(_compare(http.base_url, peer, *case))) for name, case in cases.items()]
    print_table(("16-bit weights", *_HEADINGS), rows)


def _compare(
    url: object, peer: str | None, load: Load, workload: Workload = STANDARD
) -> dict[str, Figures]:
    urls = {"tokenmill": url} | ({"peer": peer} if peer else {})
    return in_turns({name: partial(measure, each, load, workload) for name, each in urls.items()})


def _row(figures: dict[str, Figures]) -> list[object]:
    ours, peer = figures["tokenmill"], figures.get("peer", {})
    row = [side.get(key, "-") for key in ("rate", "first", "slow gap") for side in (ours, peer)]
    return [*row[:2], ours["rate"] / peer["rate"] if peer else "-", *row[2:]]
