"""What this processor could do at best, and the share of it that the product reaches."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numba
import numpy as np

from benchmarks.product import STANDARD, measure, serving
from benchmarks.throughput import CLIENT_COUNTS
from benchmarks.turns import in_turns, print_table
from harness import MODEL
from tokenmill.catalog import open_model
from tokenmill.settings import DEFAULT_MODEL
from tokenmill_ops.bench.workload import Clients
from tokenmill_worker.kernels.cpu.memory import Arena
from tokenmill_worker.kernels.cpu.team import usable_cores
from tokenmill_worker.kernels.cpu.vectors import LANES, fma, load, splat, total

_FLOATS_PER_THREAD = 2**27
_ROUNDS_OF_SUMS = 50_000_000
_CHAINS = 10  # enough independent sums to hide the latency of a multiply-add


def roofline() -> None:
    """The 135M and the 360M in 16 bits, against this processor's bandwidth and arithmetic."""
    bandwidth, flops = _limits()
    print(f"Limits: {bandwidth / 1e9:.0f} GB/s read, {flops / 1e9:.0f} GFLOP/s in float32\n")
    rows = []
    with serving(model=MODEL) as small, serving(model=DEFAULT_MODEL) as large:
        for count in CLIENT_COUNTS:
            clients = Clients(count, requests=max(count, 4))
            urls = {MODEL: small.base_url, DEFAULT_MODEL: large.base_url}
            rates = in_turns({name: partial(measure, url, clients) for name, url in urls.items()})
            row: list[object] = [count]
            for name, figures in rates.items():
                best = _best_rate(open_model(name).config, count, bandwidth, flops)
                row += [figures["rate"], best, f"{figures['rate'] / best:.0%}"]
            rows.append(row)
    sides = ((f"{size} tokens/s", "Roofline", "Share") for size in ("135M", "360M"))
    print_table(("Clients", *(heading for side in sides for heading in side)), rows)


def _best_rate(config: dict[str, Any], clients: int, bandwidth: float, flops: float) -> float:
    """Counts only the matrices: prompts at the arithmetic limit, output at the lower of the two."""
    hidden = config["hidden_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = hidden * (2 * hidden + 2 * kv_width + 3 * config["intermediate_size"])
    body = layer * config["num_hidden_layers"]
    whole = body + hidden * config["vocab_size"]
    prompt_seconds = STANDARD.prompt_tokens * 2 * body / flops
    token_seconds = max(2 * whole / bandwidth / clients, 2 * whole / flops)
    return float(STANDARD.output_tokens / (prompt_seconds + STANDARD.output_tokens * token_seconds))


def _limits() -> tuple[float, float]:
    cores = usable_cores()
    arrays = [Arena().zeros((_FLOATS_PER_THREAD,), np.float32) for _ in range(cores)]
    for array in arrays:
        array.fill(1)
    reading = _fastest(_read, arrays)
    summing = _fastest(_multiply_add, [_ROUNDS_OF_SUMS] * cores)
    operations = 2 * LANES * _CHAINS * _ROUNDS_OF_SUMS
    return cores * 4 * _FLOATS_PER_THREAD / reading, cores * operations / summing


def _fastest(function: Callable[[Any], float], arguments: list[Any]) -> float:
    seconds = []
    with ThreadPoolExecutor(len(arguments)) as threads:
        for _ in range(8):
            started = time.perf_counter()
            list(threads.map(function, arguments))
            seconds.append(time.perf_counter() - started)
    return min(seconds)


@numba.njit(nogil=True)
def _read(values: Any) -> float:
    """Four streams at once, which keeps more requests to memory in flight than one does."""
    quarter = len(values) // 4
    a = b = c = d = splat(0.0)
    for at in range(0, quarter, LANES):
        a, b = a + load(values, at), b + load(values, quarter + at)
        c, d = c + load(values, 2 * quarter + at), d + load(values, 3 * quarter + at)
    return total(a + b + c + d)


@numba.njit(nogil=True)
def _multiply_add(rounds: int) -> float:
    x = splat(1 / rounds)
    a, b, c, d, e = splat(0.0), splat(1.0), splat(2.0), splat(3.0), splat(4.0)
    f, g, h, i, j = splat(5.0), splat(6.0), splat(7.0), splat(8.0), splat(9.0)
    for _ in range(rounds):
        a, b, c, d, e = fma(a, x, x), fma(b, x, x), fma(c, x, x), fma(d, x, x), fma(e, x, x)
        f, g, h, i, j = fma(f, x, x), fma(g, x, x), fma(h, x, x), fma(i, x, x), fma(j, x, x)
    return total(a + b + c + d + e + f + g + h + i + j)
