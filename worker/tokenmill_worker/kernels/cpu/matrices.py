"""Stages that read packed weights: the linear layers and the embedding."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from tokenmill_worker.kernels.cpu.jit import inline
from tokenmill_worker.kernels.cpu.layout import BAND_ROWS, count_rows, count_tiles, first_row
from tokenmill_worker.kernels.cpu.memory import Bytes, Floats, advance
from tokenmill_worker.kernels.cpu.tiles import (
    FULL_PACE,
    MOST_PANELS,
    PANEL,
    SPAN,
    TILE_ROWS,
    Storage,
    multiply,
    panel_weight,
    whole_spans,
)
from tokenmill_worker.kernels.cpu.vectors import (
    LANES,
    exp,
    fma,
    load,
    splat,
    store_some,
    where_less,
)

# Far enough that memory and arithmetic overlap for a tile of a few rows, which takes about as long
# as either. At 1 KiB their times add up, and nothing is gained beyond 4.
_PREFETCH_BYTES = 4096


class LinearArguments(NamedTuple):
    tiles: Floats
    scales: Floats  # [rows]
    selected: bool  # whether the rows are the logit rows, or all tokens
    panels: Bytes
    num_panels: int
    panel_bytes: int
    bias: Floats  # [num_panels * PANEL]
    gated: bool
    inputs: int
    outputs: int
    target: Floats  # [rows, outputs]
    gelu: bool = False  # whether the gate is GELU, or SiLU


class EmbedArguments(NamedTuple):
    panels: Bytes
    panel_bytes: int
    width: int
    target: Floats  # [tokens, width]
    scale: float = 1.0


class SelectArguments(NamedTuple):
    source: Floats  # [tokens, width]
    width: int
    target: Floats  # [logit rows, width]


@cache
def linear_stage(storage: Storage) -> Callable[..., None]:
    def linear(arguments: Any, layout: Any, scratch: Any, first: int, last: int) -> None:
        """An item is one panel times one band of rows."""
        given = arguments[0]
        rows = count_rows(layout, given.selected)
        depth, size = given.inputs, given.panel_bytes
        while first < last:
            # Few rows leave registers for more panels: one from each of a few runs of items.
            runs = max(min(TILE_ROWS // rows, MOST_PANELS, last - first), 1)
            length = (last - first) // runs
            for item in range(first, first + length):
                band, index = divmod(item, given.num_panels)
                start, end = _band_tiles(band, rows)
                panel, stride = advance(given.panels, index * size), length * size
                for tile in range(start, end):
                    row = first_row(tile, rows)
                    count = first_row(tile + 1, rows) - row
                    left = advance(given.tiles, tile * TILE_ROWS * whole_spans(depth))
                    lead, pace = _plan_prefetch(size, tile - start, end - start, item == first)
                    ahead = advance(panel, lead // runs)
                    multiply(
                        storage,
                        scratch,
                        left,
                        panel,
                        ahead,
                        count,
                        depth,
                        False,
                        runs,
                        stride,
                        pace,
                    )
                    for run in range(runs):
                        for within in range(count):
                            sums = advance(scratch, (run * count + within) * SPAN)
                            _write_outputs(given, row + within, index + run * length, sums)
            first += runs * length

    return linear


@inline
def _band_tiles(band: int, rows: int) -> tuple[int, int]:
    """Bands are about equal."""
    tiles, bands = count_tiles(rows), (rows + BAND_ROWS - 1) // BAND_ROWS
    return band * tiles // bands, (band + 1) * tiles // bands


@inline
def _plan_prefetch(panel_bytes: int, tile: int, tiles: int, is_cold: bool) -> tuple[int, int]:
    """How far past a panel's start one of a band's tiles prefetches, and at what pace.

    A band's tiles fetch the next panel between them, so that memory is busy all through the
    arithmetic. A lone tile, or the first on a panel that nobody has fetched, leads its own reads.
    """
    leading = 1 if is_cold or tiles == 1 else 0
    if tile < leading:
        return _PREFETCH_BYTES, FULL_PACE
    lead = panel_bytes + panel_bytes * (tile - leading) // (tiles - leading)
    return lead, FULL_PACE // (tiles - leading)


@inline
def _write_outputs(given: Any, row: int, panel: int, sums: Any) -> None:
    scale, outputs = splat(given.scales[row]), given.outputs
    low = fma(load(sums, 0), scale, load(given.bias, panel * PANEL))
    high = fma(load(sums, LANES), scale, load(given.bias, panel * PANEL + LANES))
    target = advance(given.target, row * outputs)
    if given.gated:
        gate = _gelu(low) if given.gelu else low / (splat(1.0) + exp(splat(0.0) - low))
        store_some(target, panel * LANES, outputs - panel * LANES, gate * high)
    else:
        store_some(target, panel * PANEL, outputs - panel * PANEL, low)
        store_some(target, panel * PANEL + LANES, outputs - panel * PANEL - LANES, high)


@inline
def _gelu(value: Any) -> Any:
    """The form with tanh, in which (1 + tanh(x)) / 2 is 1 / (1 + exp(-2x))."""
    cubic = fma(value * value, splat(0.044715), splat(1.0)) * value
    power = cubic * splat(-2 * math.sqrt(2 / math.pi))
    # A gate near -10 would give subnormal numbers, which are slow to multiply.
    return where_less(splat(40.0), power, splat(0.0), value / (splat(1.0) + exp(power)))


@cache
def embed_stage(storage: Storage) -> Callable[..., None]:
    def embed(arguments: Any, layout: Any, scratch: Any, first: int, last: int) -> None:
        """An item is a token. Reading panels lets a tied output layer share the one copy."""
        given = arguments[0]
        for token in range(first, last):
            index, column = divmod(layout[0].token_ids[token], PANEL)
            panel = advance(given.panels, index * given.panel_bytes)
            for at in range(given.width):
                weight = panel_weight(storage, panel, at, column)
                given.target[token * given.width + at] = weight * given.scale

    return embed


def select(arguments: Any, layout: Any, scratch: Any, first: int, last: int) -> None:
    """An item is a logit row."""
    given = arguments[0]
    for row in range(first, last):
        source = advance(given.source, layout[0].logit_rows[row] * given.width)
        for at in range(given.width):
            given.target[row * given.width + at] = source[at]
